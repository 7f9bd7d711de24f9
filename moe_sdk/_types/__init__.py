"""The records and options that users see and every layer passes on."""

"""The native core behind typed calls and events. No other package touches cffi."""

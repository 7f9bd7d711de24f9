"""The public classes: Runtime, Model, Session, Stream and Experts."""

"""moe-sdk in other frameworks. Each module needs the extra of its name."""

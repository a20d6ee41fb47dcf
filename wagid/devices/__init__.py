"""The plugins that wagid serves: devices from backends, offered as device plugins or through DRA."""

"""Running an installation: backups, retention and reloading."""

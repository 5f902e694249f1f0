"""Workers, their runners and the backends that these compute with."""

"""How a deep fit is planned, started, trained and read."""

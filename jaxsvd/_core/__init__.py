"""Input checks, precision and operators: what every algorithm stands on."""

"""Files, processes, errors, redaction and plugins: what every other part stands on."""

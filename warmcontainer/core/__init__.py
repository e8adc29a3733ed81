"""Pure decisions over frozen records."""

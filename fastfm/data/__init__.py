"""From files to ids and values. Readers import their libraries on first use."""

"""From any table with one row a step to steps under our column names."""

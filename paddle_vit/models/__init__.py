"""The networks, and ways to give them their first weights."""

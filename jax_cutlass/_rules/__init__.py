"""Each operation's shapes, derivatives, vmap rule, sharding and portable path."""

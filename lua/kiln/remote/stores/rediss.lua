-- A rediss:// remote is the same store as a redis:// one, and the scheme turns on TLS.
return require "kiln.remote.stores.redis"

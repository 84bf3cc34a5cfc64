return require "kiln.remote.stores.http"

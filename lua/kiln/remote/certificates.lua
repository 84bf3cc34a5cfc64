-- Says which certificates a remote's TLS uses, whether libcurl or OpenSSL speaks it. A library may
-- have been built on another system, as in a wheel, so the paths that it knows are not relied on.
local files = require "kiln.base.files"

local M = {}

-- Each system keeps the authorities that it trusts in one of these files.
local SYSTEM_BUNDLES = {
  "/etc/ssl/certs/ca-certificates.crt", -- Debian, Ubuntu, Arch and Alpine
  "/etc/pki/tls/certs/ca-bundle.crt", -- Red Hat and Amazon Linux
  "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", -- Fedora
  "/etc/ssl/ca-bundle.pem", -- SUSE
  "/etc/ssl/cert.pem",
}

--- The setting that names each file.
local SETTINGS = { authorities = "remote_ca", certificate = "remote_cert", key = "remote_key" }

--- The paths of PEM files.
---@class kiln.Certificates
---@field authorities? string the only certificates to trust
---@field certificate? string this machine's own, which is followed by its key unless `key` is set
---@field key? string

--- OpenSSL's variable SSL_CERT_FILE overrides the system's choice.
---@return string?
local function system_bundle()
  for _, path in ipairs { os.getenv "SSL_CERT_FILE" or "", unpack(SYSTEM_BUNDLES) } do
    if files.read(path, 1) then return path end
  end
  return nil
end

--- Returns the files that the settings name, or raises a string if one of them cannot be read.
---@param settings table
---@param authorities? string a store's own choice, which gives way only to remote_ca
---@return kiln.Certificates
function M.options(settings, authorities)
  local options = {}
  for option, setting in pairs(SETTINGS) do
    local path = settings[setting]
    if path and not files.read(path, 1) then
      error(("%s names %s, which cannot be read"):format(setting, path), 0)
    end
    options[option] = path
  end
  if options.key and not options.certificate then error("remote_key needs remote_cert", 0) end
  options.authorities = options.authorities or authorities or system_bundle()
  return options
end

return M

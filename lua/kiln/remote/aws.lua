-- Finds the credentials, region and endpoint for an s3:// remote where AWS's own tools find them:
-- first in the environment, and then in a profile of the shared files. It uses only what is written
-- there. It runs no program and asks no service for credentials, not even the instance's metadata.
-- No error here quotes a value, since a secret may have been put in the wrong place.
local files = require "kiln.base.files"

local M = {}

--- The variables that hold credentials.
M.CREDENTIALS = { AWS_ACCESS_KEY_ID = true, AWS_SECRET_ACCESS_KEY = true, AWS_SESSION_TOKEN = true }

-- Each of these variables, or keys of a profile, means that credentials are to be fetched.
local FETCHING_VARIABLES = {
  "AWS_WEB_IDENTITY_TOKEN_FILE",
  "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
  "AWS_CONTAINER_CREDENTIALS_FULL_URI",
}
local FETCHING_KEYS = { "role_arn", "sso_session", "sso_start_url", "credential_process" }

local VARIABLES = {
  "AWS_ACCESS_KEY_ID",
  "AWS_SECRET_ACCESS_KEY",
  "AWS_SESSION_TOKEN",
  "AWS_REGION",
  "AWS_DEFAULT_REGION",
  "AWS_ENDPOINT_URL",
  "AWS_ENDPOINT_URL_S3",
  "AWS_CA_BUNDLE",
  "AWS_PROFILE",
  "AWS_SHARED_CREDENTIALS_FILE",
  "AWS_CONFIG_FILE",
  "HOME",
  unpack(FETCHING_VARIABLES),
}

---@class kiln.AwsCredentials
---@field key string
---@field secret string
---@field token? string

---@class kiln.AwsSettings
---@field credentials? kiln.AwsCredentials without these, requests are anonymous
---@field region string
---@field endpoint? string
---@field authorities? string a file of the certificates to trust
---@field addressing_style? string

--- Returns those of AWS's variables that are set, without the white space around their values.
---@return table<string, string>
function M.variables()
  local variables = {}
  for _, name in ipairs(VARIABLES) do
    variables[name] = (os.getenv(name) or ""):match "^%s*(.*%S)"
  end
  return variables
end

--- Parses a shared file. A key with no value begins a group of indented keys, named GROUP.KEY here.
---@param path string
---@param home string?
---@return table<string, table<string, string>> sections by their headings
local function read_sections(path, home)
  if path:find "^~/" then
    if not home then return {} end
    path = home .. path:sub(2)
  end
  local sections = {}
  local group
  local current = "" -- This stands for whatever comes before the first heading.
  sections[current] = {}
  for line in files.as_text(files.read(path) or "", path):gmatch "[^\r\n]+" do
    local heading = line:match "^%s*%[%s*(.-)%s*%]"
    local indent, key, value = line:match "^(%s*)([%w_]+)%s*=%s*(.-)%s*$"
    if heading then
      current = heading:gsub("%s+", " "):gsub('"', "")
      sections[current] = sections[current] or {}
      group = nil
    elseif key and group and #indent > group.depth then
      sections[current][group.name .. "." .. key:lower()] = value
    elseif value == "" then
      group = { name = key:lower(), depth = #indent }
    elseif key then
      sections[current][key:lower()] = value
      group = nil
    end
  end
  return sections
end

--- Returns the keys of the chosen profile. The file of credentials overrides the other.
---@param variables table<string, string>
---@return table<string, string>
local function read_profile(variables)
  local name = variables.AWS_PROFILE or "default"
  local config = read_sections(variables.AWS_CONFIG_FILE or "~/.aws/config", variables.HOME)
  local path = variables.AWS_SHARED_CREDENTIALS_FILE or "~/.aws/credentials"
  local credentials = read_sections(path, variables.HOME)[name]
  local profile = config["profile " .. name] or name == "default" and config.default
  if name ~= "default" and not (profile or credentials) then
    error("AWS_PROFILE names a profile that is in neither of AWS's shared files", 0)
  end
  profile = profile or {}
  for key, value in pairs(credentials or {}) do
    profile[key] = value
  end
  local services = profile.services and config["services " .. profile.services] or {}
  profile.endpoint_url = services["s3.endpoint_url"] or profile.endpoint_url
  return profile
end

---@param key string?
---@param secret string?
---@param token string?
---@param names string what the first two are called
---@return kiln.AwsCredentials?
local function checked(key, secret, token, names)
  if not (key or secret) then return nil end
  if not (key and secret) then error(("only one of %s is set"):format(names), 0) end
  if (key .. secret .. (token or "")):find "%c" then
    error("AWS's credentials have a line break or a control character in them", 0)
  end
  return { key = key, secret = secret, token = token }
end

--- Raises an error if any of some settings is present.
---@param settings table<string, string>
---@param names string[]
local function forbid_fetching(settings, names)
  for _, name in ipairs(names) do
    if settings[name] then
      local format = "kiln does not fetch credentials as %s asks; "
        .. "`aws configure export-credentials --format env` prints variables to set"
      error(format:format(name), 0)
    end
  end
end

---@param variables table<string, string>
---@param profile table<string, string>
---@return kiln.AwsCredentials?
local function find_credentials(variables, profile)
  local credentials = checked(
    variables.AWS_ACCESS_KEY_ID,
    variables.AWS_SECRET_ACCESS_KEY,
    variables.AWS_SESSION_TOKEN,
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
  )
  -- The keys of a profile that has a role are only for assuming that role.
  if not (credentials or profile.role_arn) then
    credentials = checked(
      profile.aws_access_key_id,
      profile.aws_secret_access_key,
      profile.aws_session_token,
      "the profile's aws_access_key_id and aws_secret_access_key"
    )
  end
  if credentials then return credentials end
  forbid_fetching(profile, FETCHING_KEYS)
  forbid_fetching(variables, FETCHING_VARIABLES)
  return nil
end

--- Reads the shared files, and returns what they and the variables say. Raises a string if that
--- cannot be used.
---@param variables table<string, string> from `M.variables`
---@return kiln.AwsSettings
function M.settings(variables)
  local profile = read_profile(variables)
  return {
    credentials = find_credentials(variables, profile),
    region = variables.AWS_REGION or variables.AWS_DEFAULT_REGION or profile.region or "us-east-1",
    endpoint = variables.AWS_ENDPOINT_URL_S3 or variables.AWS_ENDPOINT_URL or profile.endpoint_url,
    authorities = variables.AWS_CA_BUNDLE or profile.ca_bundle,
    addressing_style = profile["s3.addressing_style"],
  }
end

return M

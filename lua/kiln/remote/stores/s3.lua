-- A remote cache in a bucket of S3, or of a server like it:
--
--   s3://BUCKET[/PREFIX][?addressing_style=STYLE]
--
-- Each value is the object PREFIX/KIND/NAME, and its version is its ETag. Only GetObject and
-- PutObject need be allowed. aws.lua finds the credentials, the region and the endpoint.
--
-- libcurl signs the requests. Version 7.88 signs the path and the query just as they are written,
-- signs even a header that it is told to leave out, and does not send the payload's hash, which S3
-- requires. So a request here has a path in canonical form, no query, no such header, and the hash.
local addresses = require "kiln.remote.addresses"
local aws = require "kiln.remote.aws"
local certificates = require "kiln.remote.certificates"
local core = require "kiln.base.core"
local http = require "kiln.remote.http"
local native = require "kiln.remote.native"

local M = {}
M.__index = M

local REREAD_SECONDS = 60 -- Credentials in a file may be replaced before they expire.
local REGION = "^[%w_-]+$"
local STYLES = { auto = true, path = true, virtual = true }
local FORBIDDEN, NOT_FOUND, CONFLICT, PRECONDITION_FAILED, NOT_IMPLEMENTED = 403, 404, 409, 412, 501
local MAY_NAME_REGION = { [301] = true, [307] = true, [400] = true }

-- What some of S3's error codes mean for the user.
local CAUSES = {
  AuthorizationHeaderMalformed = "check AWS_REGION and AWS_ACCESS_KEY_ID",
  ExpiredToken = "the session token has expired",
  InvalidAccessKeyId = "it does not know the access key",
  InvalidToken = "the session token is wrong",
  InvalidTokenId = "the session token is wrong",
  NoSuchBucket = "the bucket does not exist",
  PermanentRedirect = "the bucket is at another endpoint",
  RequestTimeTooSkewed = "this machine's clock is wrong",
  SignatureDoesNotMatch = "the secret key is wrong",
  SlowDown = "it has too many requests",
}

--- Returns a prefix as Signature Version 4 spells it. libcurl would drop "." and ".." from a URL.
---@param path string
---@return string
local function canonical_prefix(path)
  local prefix = (addresses.decode(path) or ""):gsub("/+$", "")
  if (prefix .. "/"):find "/%.?%.?/" then error("its prefix cannot have //, /./ or /../", 0) end
  local encoded = prefix:gsub("[^A-Za-z0-9/._~-]", function(character)
    return ("%%%02X"):format(character:byte())
  end)
  return encoded
end

--- Returns the URL of a bucket. By default the bucket is in the host's name only at AWS, and only
--- if it is one label of a name, as AWS's certificates require.
---@param bucket string
---@param region string
---@param endpoint string?
---@param style string
---@return string
local function bucket_url(bucket, region, endpoint, style)
  local is_label = bucket:find "^[a-z0-9-]+$" ~= nil
  local is_virtual = style == "virtual" or style == "auto" and is_label and not endpoint
  local domain = region:find "^cn%-" and "amazonaws.com.cn" or "amazonaws.com"
  endpoint = endpoint or ("https://s3.%s.%s"):format(region, domain)
  local scheme, location = endpoint:match "^(https?://)([^/@?#%s][^@?#%s]-)/*$"
  if not scheme then error("its endpoint must be a URL like https://HOST[:PORT]", 0) end
  if is_virtual then return scheme .. bucket .. "." .. location end
  return scheme .. location .. "/" .. bucket
end

---@param region string
function M:set_region(region)
  self.region = region
  self.base = bucket_url(self.bucket, region, self.endpoint, self.style) .. self.prefix
end

---@param address kiln.Address
---@param settings table
---@return kiln.RemoteStore
function M.open(address, settings)
  if address.user or address.password then
    error("its URL cannot have credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", 0)
  end
  local bucket, path, query = (address.authority .. address.path):match "^([^/?#]*)([^?#]*)(.*)$"
  if not bucket:find "^%w[%w._-]*$" then
    error("it must be like s3://BUCKET/PREFIX, with any server in AWS_ENDPOINT_URL", 0)
  end
  local found = aws.settings(settings.aws)
  local style = found.addressing_style or "auto"
  if query ~= "" then style = query:match "^%?addressing_style=(.*)$" end
  if not STYLES[style] then
    error("its only option is addressing_style, which is path, virtual or auto", 0)
  end
  if not found.region:find(REGION) then error("its region must be a name like us-east-1", 0) end
  local self = setmetatable({
    bucket = bucket,
    prefix = canonical_prefix(path),
    endpoint = found.endpoint,
    style = style,
    variables = settings.aws,
    credentials = found.credentials,
    read_at = core.now(),
    has_conditions = true,
    client = http.new(certificates.options(settings, found.authorities)),
  }, M)
  self:set_region(found.region)
  return self
end

---@param operation kiln.Operation
---@return kiln.HttpRequest
function M:request(operation)
  local request = http.request(self.base, operation)
  local headers = request.headers
  if self.has_conditions and operation.replaces then
    table.insert(headers, "If-Match: " .. operation.replaces)
  elseif self.has_conditions and operation.replaces == false then
    table.insert(headers, "If-None-Match: *")
  end
  local credentials = self.credentials
  if not credentials then return request end
  request.scope = ("aws:amz:%s:s3"):format(self.region)
  request.key = credentials.key
  request.secret = credentials.secret
  table.insert(headers, "x-amz-content-sha256: " .. native.sha256(operation.value or ""))
  if credentials.token then table.insert(headers, "x-amz-security-token: " .. credentials.token) end
  return request
end

--- Describes an error by its code alone, since the rest may quote the request and its token.
---@param status integer
---@param code string?
---@return string
function M:describe(status, code)
  local cause = CAUSES[code]
  if status == FORBIDDEN and not self.credentials then
    cause = "kiln has found no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
  end
  return ("it says %s%s"):format(code or status, cause and ": " .. cause or "")
end

--- Says whether a response means that there is no such object. S3 denies access to a missing object
--- unless ListBucket is allowed. It may then name the action that it lacks, but need not. The
--- response to HEAD has no body, and so no code.
---@param response kiln.HttpRequest
---@param code string?
---@return boolean
local function is_missing(response, code)
  if response.status == NOT_FOUND then return code ~= "NoSuchBucket" end
  if response.status ~= FORBIDDEN then return false end
  if response.method == "HEAD" then return true end
  return code == "AccessDenied" and not response.answer:find("s3:GetObject", 1, true)
end

--- A redirect is never followed, so that no other host gets the token. Only the name of the
--- bucket's region is taken from it.
---@param response kiln.HttpRequest
---@return boolean is_elsewhere whether the request was meant for the wrong region
function M:learn_region(response)
  if not MAY_NAME_REGION[response.status] then return false end
  local region = http.field(response, "x-amz-bucket-region")
    or response.answer:match "<Region>(.-)<"
  if not (region and region:find(REGION)) then return false end
  self:set_region(region)
  return region ~= self.asked_region
end

---@param operation kiln.Operation
---@param response kiln.HttpRequest
---@return boolean? should_repeat
function M:record(operation, response)
  local status = response.status
  local is_get = operation.verb == "get"
  if http.is_success(response) then
    operation.answer = is_get and response.answer or nil
    operation.version = http.field(response, "etag")
    return false
  end
  local code = response.answer:match "<Code>(%w+)</Code>"
  if is_get and is_missing(response, code) then return false end
  local is_conditional = operation.replaces ~= nil
  if
    is_conditional and (status == PRECONDITION_FAILED or status == CONFLICT or code == "NoSuchKey")
  then
    operation.is_outdated = true
    -- A conflict is with a write that is still under way, and may yet fail.
    return status == CONFLICT
  end
  operation.refusal = self:describe(status, code)
  if is_conditional and status == NOT_IMPLEMENTED then
    self.has_conditions = false
    return true
  end
  return self:learn_region(response) or code == "RequestTimeout"
end

---@param operations kiln.Operation[]
---@param patience kiln.Patience the timeouts
function M:exchange(operations, patience)
  if core.now() - self.read_at > REREAD_SECONDS then
    self.credentials = aws.settings(self.variables).credentials
    self.read_at = core.now()
  end
  self.asked_region = self.region
  local ok, reason = pcall(self.client.exchange, self.client, self, operations, patience)
  if not ok then error(("%s: %s"):format(self.base:match "//([^/]*)", reason), 0) end
end

return M

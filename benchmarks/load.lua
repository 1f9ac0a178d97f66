-- For wrk: post the files FOLDER/0 to FOLDER/(COUNT - 1) in turn, and end with one line of JSON.
local requests, turn = {}, 0

function init(args)
  local folder, count, content_type = args[1], tonumber(args[2]), args[3]
  for index = 0, count - 1 do
    local file = io.open(folder .. "/" .. index, "rb")
    local body = file:read("*a")
    file:close()
    requests[index + 1] = wrk.format("POST", nil, { ["Content-Type"] = content_type }, body)
  end
  if count == 0 then requests[1] = wrk.format("GET") end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format('{"rate": %f, "median_ms": %f, "p99_ms": %f, "answered": %d, "failed": %d}\n',
    (summary.requests - errors.status) / summary.duration * 1e6, latency:percentile(50) / 1e3,
    latency:percentile(99) / 1e3, summary.requests - errors.status,
    errors.status + errors.connect + errors.read + errors.write + errors.timeout))
end

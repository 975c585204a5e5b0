-- Making, trimming and counting streams. The files of this folder are one script, whose first
-- argument names one of `operations`.

local stream, returns, bookmarks = KEYS[1], KEYS[2], KEYS[3]
local call = redis.call
local operations = {}

-- A group of one of these names says that triggerd made the stream. Unlike a key of its own, it
-- cannot outlive the stream. It stands at the last possible id, so it never has a backlog.
local MARKS = { queue = 'triggerd/queue', topic = 'triggerd/topic' }
local LAST_ID = '18446744073709551615-18446744073709551615'

local function fields(list)
  local map = {}
  for i = 1, #list, 2 do map[list[i]] = list[i + 1] end
  return map
end

-- The parts of an id do not fit Lua's numbers.
local function sorts_before(one, other)
  local function padded(id)
    local time, sequence = id:match('(%d+)-(%d+)')
    return ('0'):rep(20 - #time) .. time .. ('0'):rep(20 - #sequence) .. sequence
  end
  return padded(one) < padded(other)
end

local function successor(id)
  local time, sequence = id:match('(%d+)-(%d+)')
  return #sequence > 14 and id or ('%s-%.0f'):format(time, sequence + 1)
end

local function now()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- The stream's marks and its other groups; nil if the key holds no stream.
local function survey()
  if call('TYPE', stream).ok ~= 'stream' then return nil end
  local found = { groups = {}, named = {} }
  for _, listed in ipairs(call('XINFO', 'GROUPS', stream)) do
    local group = fields(listed)
    if group.name == MARKS.queue then
      found.queue = true
    elseif group.name == MARKS.topic then
      found.topic = true
    else
      table.insert(found.groups, group)
      found.named[group.name] = group
    end
  end
  found.ours = found.queue or found.topic
  return found
end

-- Whether an entry is of no more use once the one group has acknowledged it.
local function is_plain_queue(found)
  return found.queue and #found.groups == 1 and call('EXISTS', bookmarks) == 0
end

-- Removes from a stream of ours the entries before the oldest that anybody needs.
local function trim(found)
  if not (found and found.ours) or (found.queue and #found.groups == 0) then return end
  local oldest
  local function keep(id)
    if not oldest or sorts_before(id, oldest) then oldest = id end
  end
  for _, group in ipairs(found.groups) do
    keep(successor(group['last-delivered-id']))
    if group.pending > 0 then keep(call('XPENDING', stream, group.name, '-', '+', 1)[1][1]) end
  end
  for reader, bookmark in pairs(fields(call('HGETALL', bookmarks))) do
    local id, deadline = bookmark:match('(%S+) (%d+)')
    if tonumber(deadline) < now() then call('HDEL', bookmarks, reader) else keep(id) end
  end
  if oldest then call('XTRIM', stream, 'MINID', oldest) else call('XTRIM', stream, 'MAXLEN', 0) end
end

function operations.trim()
  trim(survey())
end

-- Returns 0 if the stream is missing and may not be made. It writes nothing to one that is ready,
-- since a full Redis would refuse that.
function operations.prepare(kind, group, create)
  local found = survey()
  if found and not (kind == 'queue' and found.topic and not found.queue) then return 1 end
  if create == '0' then
    return found and found.named[group] and 1 or 0
  end
  call('XGROUP', 'CREATE', stream, MARKS[kind], LAST_ID, 'MKSTREAM')
  if kind == 'queue' and not (found and found.named[group]) then
    call('XGROUP', 'CREATE', stream, group, 0)
  end
  return 1
end

function operations.unsubscribe(group)
  if not survey() then return end
  call('XGROUP', 'DESTROY', stream, group)
  trim(survey())
end

-- Whether to list the stream as a queue, and whether as a topic.
function operations.kinds(group)
  local found = survey()
  if not found then return { 0, 0 } end
  if found.ours then return { found.queue and 1 or 0, found.topic and 1 or 0 } end
  return (found.named[group] or #found.groups == 0) and { 1, 0 } or { 0, 1 }
end

-- Redis's lag can be missing or stale, so it is the last resort.
local function unacknowledged(group)
  local length, delivered = call('XLEN', stream), group['last-delivered-id']
  if not call('XREAD', 'COUNT', 1, 'STREAMS', stream, delivered) then return group.pending end
  if #call('XRANGE', stream, '-', delivered, 'COUNT', 1) == 0 then return length end
  return math.min(length, group.pending + math.max(1, group.lag or length))
end

function operations.queue_depth(name)
  local found = survey()
  local group = found and found.named[name]
  if not found or (found.topic and not group) then return false end
  if not group then return call('XLEN', stream) end
  local depth = unacknowledged(group)
  -- Deleting entries costs a group its lag, but leaves only what is unacknowledged.
  return depth > group.pending and is_plain_queue(found) and call('XLEN', stream) or depth
end

-- The groups' names, and their depths.
function operations.topic_depth()
  local found, names, depths = survey(), {}, {}
  if not found then return false end
  for i, group in ipairs(found.groups) do
    names[i], depths[i] = group.name, unacknowledged(group)
  end
  return { names, depths }
end

-- Reading through a consumer group.

-- The consumer that holds what was given back, in order, until a reader claims it.
local RETURNED = 'triggerd/returned'
local BATCH = 1000

local function holding(group, consumer, id)
  return call('XPENDING', stream, group, id, id, 1, consumer)[1]
end

-- The time makes it look long idle, so that a native XAUTOCLAIM takes it at once too.
local function put_back(group, id, deliveries)
  call('XCLAIM', stream, group, RETURNED, 0, id, 'TIME', 1, 'RETRYCOUNT', deliveries, 'JUSTID')
end

local function wake_readers()
  call('XADD', returns, 'MAXLEN', 1, '*', 'wake', 1)
  call('PEXPIRE', returns, 10000)
end

-- Gives back what the consumers of a server's earlier starts held, so that nothing newer passes it.
local function dismiss_predecessors(group, any_start, this_start)
  for _, listed in ipairs(call('XINFO', 'CONSUMERS', stream, group)) do
    local name = fields(listed).name
    if name:sub(1, #any_start) == any_start and name:sub(1, #this_start) ~= this_start then
      operations.leave_group(group, name)
    end
  end
end

-- Returns 0 if the group is missing and may not be made.
function operations.join(group, kind, create, any_start, this_start)
  local found = survey()
  if found and found.named[group] then
    dismiss_predecessors(group, any_start, this_start)
    return 1
  end
  if not found or (kind == 'queue' and create == '0') then return 0 end
  if kind == 'queue' then
    call('XGROUP', 'CREATE', stream, group, 0)
  else
    local added = fields(call('XINFO', 'STREAM', stream))['entries-added']
    call('XGROUP', 'CREATE', stream, group, '$', 'ENTRIESREAD', added)
  end
  return 1
end

-- Takes what was given back. With a `sweep` cursor, what has outlasted its lease is added first.
function operations.claim(group, consumer, count, lease, sweep)
  local found = survey()
  local state = found and found.named[group]
  if not state then return redis.error_reply('NOGROUP the group is gone') end
  local ids, deliveries, cursor, more = {}, {}, '0-0', 0
  if state.pending > 0 then
    if sweep then
      local swept = call('XAUTOCLAIM', stream, group, RETURNED, lease, sweep, 'COUNT', BATCH, 'JUSTID')
      cursor = swept[1]
      if #swept[2] > 0 then wake_readers() end
    end
    for i, row in ipairs(call('XPENDING', stream, group, '-', '+', count + 1, RETURNED)) do
      local id, delivery = row[1], row[4] + 1
      if i > tonumber(count) then
        more = 1
      -- Redis forgets here an id whose entry was deleted.
      elseif call('XCLAIM', stream, group, consumer, 0, id, 'RETRYCOUNT', delivery, 'JUSTID')[1] then
        table.insert(ids, id)
        table.insert(deliveries, delivery)
      end
    end
  end
  local woken = call('XREVRANGE', returns, '+', '-', 'COUNT', 1)[1]
  return { ids, deliveries, more, cursor, state['last-delivered-id'], woken and woken[1] or '0-0' }
end

function operations.acknowledge(group, ...)
  local all = call('XACK', stream, group, ...) == select('#', ...)
  local found = survey()
  -- Trimming costs less, but would free nothing behind one old message. The ids are in order.
  local oldest = all and is_plain_queue(found) and call('XPENDING', stream, group, '-', '+', 1)[1]
  if oldest and sorts_before(oldest[1], (select(-1, ...))) then call('XDEL', stream, ...) else trim(found) end
end

function operations.extend(group, consumer, ...)
  for _, id in ipairs({ ... }) do
    if holding(group, consumer, id) then call('XCLAIM', stream, group, consumer, 0, id, 'JUSTID') end
  end
end

-- `refund` is 1 if the deliveries are not to count.
function operations.give_back(group, consumer, refund, ...)
  local any = false
  for _, id in ipairs({ ... }) do
    local row = holding(group, consumer, id)
    if row then
      put_back(group, id, math.max(0, row[4] - refund))
      any = true
    end
  end
  if any then wake_readers() end
end

-- Returns 0 if the group is gone. Removing a live consumer that holds nothing does it no harm.
function operations.tend_group(group, lease)
  local found = survey()
  if not (found and found.named[group]) then return 0 end
  for _, listed in ipairs(call('XINFO', 'CONSUMERS', stream, group)) do
    local consumer = fields(listed)
    if consumer.name:find('^triggerd/') and consumer.pending == 0 and consumer.idle > tonumber(lease) then
      call('XGROUP', 'DELCONSUMER', stream, group, consumer.name)
    end
  end
  trim(found)
  return 1
end

function operations.leave_group(group, consumer)
  local found = survey()
  if not (found and found.named[group]) then return end
  repeat
    local rows = call('XPENDING', stream, group, '-', '+', BATCH, consumer)
    for _, row in ipairs(rows) do put_back(group, row[1], row[4]) end
    if #rows > 0 then wake_readers() end
  until #rows < BATCH
  call('XGROUP', 'DELCONSUMER', stream, group, consumer)
  if #call('XPENDING', stream, group, '-', '+', 1, RETURNED) == 0 then
    call('XGROUP', 'DELCONSUMER', stream, group, RETURNED)
  end
  trim(survey())
end

-- The pending ids after `after`, the count that each would next carry, and the last id delivered.
-- A queue without its group has all its entries before it.
function operations.pending(group, kind, after, count)
  local found, ids, deliveries = survey(), {}, {}
  local state = found and found.named[group]
  if not state then
    return found and kind == 'queue' and not found.topic and { ids, deliveries, '0-0' } or false
  end
  if after ~= LAST_ID then
    for i, row in ipairs(call('XPENDING', stream, group, '(' .. after, '+', count)) do
      ids[i], deliveries[i] = row[1], row[4] + 1
    end
  end
  return { ids, deliveries, state['last-delivered-id'] }
end

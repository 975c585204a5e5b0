-- Reading without a group. All that such a reader keeps in Redis expires unless it is renewed.

local HOLD = 30000

-- Keeps `trim` from the entries that the reader still needs.
local function place_bookmark(reader, id)
  call('HSET', bookmarks, reader, ('%s %.0f'):format(id, now() + HOLD))
  call('PEXPIRE', bookmarks, HOLD)
end

-- Returns the id that the reader starts after.
function operations.follow(reader)
  local last = fields(call('XINFO', 'STREAM', stream))['last-generated-id']
  if survey().ours then place_bookmark(reader, successor(last)) end
  return last
end

-- Returns 0 if the stream is gone, or entries may have been trimmed from under the reader.
function operations.tend_bookmark(reader, oldest)
  local found = survey()
  if not found then return 0 end
  if found.ours then
    -- After this first write, a full Redis lets the script go on.
    if call('HDEL', bookmarks, reader) == 0 then return 0 end
    place_bookmark(reader, oldest)
    trim(found)
  end
  return 1
end

function operations.remove_bookmark(reader)
  call('HDEL', bookmarks, reader)
  trim(survey())
end

function operations.open_reply()
  if not survey() then call('XGROUP', 'CREATE', stream, MARKS.topic, LAST_ID, 'MKSTREAM') end
  call('PEXPIRE', stream, HOLD)
  return '0-0'
end

function operations.tend_reply()
  return call('PEXPIRE', stream, HOLD)
end

function operations.close_reply()
  call('DEL', stream)
end

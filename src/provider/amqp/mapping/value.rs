//! AMQP's values in a message.
//!
//! serde_amqp copies what it reads and sets no limit on nesting, so one foreign message could
//! overflow the stack.

const MAX_DEPTH: usize = 32;
/// Bounds memory, since an array's elements may take no bytes at all.
pub const MAX_VALUES: usize = 1 << 19;

/// Types that JMS lacks are read as the next wider one, and arrays as lists.
#[derive(Clone, Debug, PartialEq)]
pub enum Item<'a> {
    Null,
    Bool(bool),
    Ubyte(u8),
    Byte(i8),
    Short(i16),
    Int(i32),
    Long(i64),
    Ulong(u64),
    Float(f32),
    Double(f64),
    Char(char),
    Time(i64),
    Uuid([u8; 16]),
    Binary(&'a [u8]),
    Text(&'a str),
    Symbol(&'a str),
    List(Vec<Item<'a>>),
    Map(Vec<(Item<'a>, Item<'a>)>),
    /// A descriptor and its value.
    Described(Box<[Item<'a>; 2]>),
}

impl<'a> Item<'a> {
    pub fn text(&self) -> Option<&'a str> {
        match *self {
            Self::Text(text) | Self::Symbol(text) => Some(text),
            _ => None,
        }
    }

    pub fn integer(&self) -> Option<i64> {
        match *self {
            Self::Ubyte(n) => Some(n.into()),
            Self::Byte(n) => Some(n.into()),
            Self::Short(n) => Some(n.into()),
            Self::Int(n) => Some(n.into()),
            Self::Long(n) | Self::Time(n) => Some(n),
            Self::Ulong(n) => n.try_into().ok(),
            _ => None,
        }
    }

    /// Writes this as a message section or other described value.
    pub fn write_as(&self, descriptor: u8, out: &mut Vec<u8>) {
        out.extend([0x00, 0x53, descriptor]);
        self.write(out);
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let mut fixed = |code: u8, bytes: &[u8]| {
            out.push(code);
            out.extend_from_slice(bytes);
        };
        match self {
            Self::Null => fixed(0x40, &[]),
            Self::Bool(truth) => fixed(if *truth { 0x41 } else { 0x42 }, &[]),
            Self::Ubyte(n) => fixed(0x50, &[*n]),
            Self::Byte(n) => fixed(0x51, &n.to_be_bytes()),
            Self::Short(n) => fixed(0x61, &n.to_be_bytes()),
            Self::Int(n) => fixed(0x71, &n.to_be_bytes()),
            Self::Long(n) => fixed(0x81, &n.to_be_bytes()),
            Self::Ulong(n) => match u8::try_from(*n) {
                Ok(small) => fixed(0x53, &[small]),
                Err(_) => fixed(0x80, &n.to_be_bytes()),
            },
            Self::Float(n) => fixed(0x72, &n.to_be_bytes()),
            Self::Double(n) => fixed(0x82, &n.to_be_bytes()),
            Self::Char(c) => fixed(0x73, &u32::from(*c).to_be_bytes()),
            Self::Time(millis) => fixed(0x83, &millis.to_be_bytes()),
            Self::Uuid(bytes) => fixed(0x98, bytes),
            Self::Binary(bytes) => write_sized(0xa0, bytes, out),
            Self::Text(text) => write_sized(0xa1, text.as_bytes(), out),
            Self::Symbol(text) => write_sized(0xa3, text.as_bytes(), out),
            Self::List(items) => write_compound(0xd0, items.iter(), out),
            Self::Map(pairs) => write_compound(0xd1, pairs.iter().flat_map(|(k, v)| [k, v]), out),
            Self::Described(parts) => {
                out.push(0x00);
                parts.iter().for_each(|part| part.write(out));
            }
        }
    }
}

fn write_sized(short_code: u8, bytes: &[u8], out: &mut Vec<u8>) {
    match u8::try_from(bytes.len()) {
        Ok(size) => out.extend([short_code, size]),
        Err(_) => {
            out.push(short_code + 0x10);
            out.extend((bytes.len() as u32).to_be_bytes());
        }
    }
    out.extend_from_slice(bytes);
}

fn write_compound<'a>(code: u8, items: impl Iterator<Item = &'a Item<'a>>, out: &mut Vec<u8>) {
    out.push(code);
    let (start, mut count) = (out.len(), 0u32);
    out.extend([0; 8]);
    for item in items {
        item.write(out);
        count += 1;
    }
    let size = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&size.to_be_bytes());
    out[start + 4..start + 8].copy_from_slice(&count.to_be_bytes());
}

/// Gives `None` for what is malformed or past the limits.
pub struct Parser<'a> {
    pub rest: &'a [u8],
    values_left: usize,
}

impl<'a> Parser<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, values_left: MAX_VALUES }
    }

    /// The descriptor and the value of a message's next section.
    pub fn section(&mut self) -> Option<(Item<'a>, Item<'a>)> {
        self.rest = self.rest.strip_prefix(&[0x00])?;
        Some((self.item(0)?, self.item(0)?))
    }

    fn item(&mut self, depth: usize) -> Option<Item<'a>> {
        let [code] = self.fixed()?;
        self.item_of(code, depth)
    }

    fn item_of(&mut self, code: u8, depth: usize) -> Option<Item<'a>> {
        self.values_left = self.values_left.checked_sub(1).filter(|_| depth < MAX_DEPTH)?;
        Some(match code {
            0x00 => Item::Described(Box::new([self.item(depth + 1)?, self.item(depth + 1)?])),
            0x40 => Item::Null,
            0x41 | 0x42 => Item::Bool(code == 0x41),
            0x43 => Item::Long(0),
            0x44 => Item::Ulong(0),
            0x45 => Item::List(Vec::new()),
            0x50 => Item::Ubyte(u8::from_be_bytes(self.fixed()?)),
            0x51 => Item::Byte(i8::from_be_bytes(self.fixed()?)),
            0x52 => Item::Long(u8::from_be_bytes(self.fixed()?).into()),
            0x53 => Item::Ulong(u8::from_be_bytes(self.fixed()?).into()),
            0x54 => Item::Int(i8::from_be_bytes(self.fixed()?).into()),
            0x55 => Item::Long(i8::from_be_bytes(self.fixed()?).into()),
            0x56 => Item::Bool(self.fixed()? != [0]),
            0x60 => Item::Int(u16::from_be_bytes(self.fixed()?).into()),
            0x61 => Item::Short(i16::from_be_bytes(self.fixed()?)),
            0x70 => Item::Long(u32::from_be_bytes(self.fixed()?).into()),
            0x71 => Item::Int(i32::from_be_bytes(self.fixed()?)),
            0x72 => Item::Float(f32::from_be_bytes(self.fixed()?)),
            0x73 => Item::Char(char::from_u32(u32::from_be_bytes(self.fixed()?))?),
            0x80 => Item::Ulong(u64::from_be_bytes(self.fixed()?)),
            0x81 => Item::Long(i64::from_be_bytes(self.fixed()?)),
            0x82 => Item::Double(f64::from_be_bytes(self.fixed()?)),
            0x83 => Item::Time(i64::from_be_bytes(self.fixed()?)),
            // The three decimal types.
            0x74 | 0x84 | 0x94 => Item::Binary(self.bytes(4 << ((code >> 4) - 7))?),
            0x98 => Item::Uuid(self.fixed()?),
            0xa0 | 0xa1 | 0xa3 | 0xb0 | 0xb1 | 0xb3 => {
                let size = self.size(code)?;
                let bytes = self.bytes(size)?;
                let text = if code & 0x0f == 0 { None } else { str::from_utf8(bytes).ok() };
                match text {
                    Some(text) if code & 0x0f == 1 => Item::Text(text),
                    Some(text) => Item::Symbol(text),
                    None => Item::Binary(bytes),
                }
            }
            0xc0 | 0xc1 | 0xd0 | 0xd1 | 0xe0 | 0xf0 => self.compound(code, depth + 1)?,
            _ => return None,
        })
    }

    fn compound(&mut self, code: u8, depth: usize) -> Option<Item<'a>> {
        let (_size, count) = (self.size(code)?, self.size(code)?);
        Some(match code {
            0xc0 | 0xd0 => Item::List((0..count).map(|_| self.item(depth)).collect::<Option<_>>()?),
            0xc1 | 0xd1 => {
                let pair = |_| Some((self.item(depth)?, self.item(depth)?));
                Item::Map((0..count / 2).map(pair).collect::<Option<_>>()?)
            }
            _ => {
                let [mut element] = self.fixed()?;
                while element == 0x00 {
                    self.item(depth)?;
                    [element] = self.fixed()?;
                }
                Item::List((0..count).map(|_| self.item_of(element, depth)).collect::<Option<_>>()?)
            }
        })
    }

    /// Takes one byte or four, as the code says.
    fn size(&mut self, code: u8) -> Option<usize> {
        Some(match code & 0x10 {
            0 => u8::from_be_bytes(self.fixed()?).into(),
            _ => u32::from_be_bytes(self.fixed()?) as usize,
        })
    }

    fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..count)
    }

    fn fixed<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }
}

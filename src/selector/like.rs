/// Matching costs up to the pattern's length for each character of the value.
pub const MAX_CHARS: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Piece {
    Literal(char),
    AnyOne,
    AnyRun,
}

/// The pattern of a LIKE.
pub struct Pattern(Vec<Piece>);

impl Pattern {
    pub fn new(text: &str, escape: Option<char>) -> Result<Self, String> {
        let mut pieces = Vec::new();
        let mut chars = text.chars().peekable();
        while let Some(c) = chars.next() {
            let escaped = chars.next_if(|&next| Some(c) == escape && [c, '%', '_'].contains(&next));
            pieces.push(match (escaped, c) {
                (Some(literal), _) => Piece::Literal(literal),
                (None, '%') => Piece::AnyRun,
                (None, '_') => Piece::AnyOne,
                (None, literal) => Piece::Literal(literal),
            });
        }
        if pieces.len() > MAX_CHARS {
            return Err(format!("a pattern of over {MAX_CHARS} characters"));
        }
        Ok(Self(pieces))
    }

    /// How many pieces matching may try for each character of the value.
    pub fn cost(&self) -> usize {
        self.0.iter().skip_while(|&&piece| piece != Piece::AnyRun).skip(1).count()
    }

    /// The pattern, with a backslash as its escape character.
    pub fn text(&self) -> String {
        let written = self.0.iter().flat_map(|piece| match *piece {
            Piece::Literal(c @ ('%' | '_' | '\\')) => [Some('\\'), Some(c)],
            Piece::Literal(c) => [None, Some(c)],
            Piece::AnyOne => [None, Some('_')],
            Piece::AnyRun => [None, Some('%')],
        });
        written.flatten().collect()
    }

    pub fn matches(&self, value: &str) -> bool {
        let (mut pieces, mut chars) = (self.0.as_slice(), value.chars());
        // Only the latest run ever needs to grow: whatever an earlier one could take, it can.
        let mut latest_run = None;
        loop {
            if let [Piece::AnyRun, rest @ ..] = pieces {
                if rest.is_empty() {
                    return true;
                }
                pieces = rest;
                latest_run = Some((rest, chars.clone()));
                continue;
            }
            match (pieces, chars.next()) {
                ([], None) => return true,
                (_, None) => return false,
                ([Piece::AnyOne, rest @ ..], _) => pieces = rest,
                ([Piece::Literal(wanted), rest @ ..], Some(c)) if *wanted == c => pieces = rest,
                _ => {
                    let Some((after_run, from)) = &mut latest_run else {
                        return false;
                    };
                    from.next();
                    (pieces, chars) = (after_run, from.clone());
                }
            }
        }
    }
}

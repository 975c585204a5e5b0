use super::Fault;
use crate::error::quote;

const KEYWORDS: [&str; 11] =
    ["AND", "OR", "NOT", "BETWEEN", "LIKE", "ESCAPE", "IN", "IS", "NULL", "TRUE", "FALSE"];
/// Longer ones first, so that `<=` is not read as `<`.
const SYMBOLS: [&str; 13] = ["<>", "<=", ">=", "=", "<", ">", "+", "-", "*", "/", "(", ")", ","];

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// A keyword in upper case, or a symbol.
    Fixed(&'static str),
    Identifier(String),
    Text(String),
    /// Without its sign, so that the least long can be written.
    Exact(u64),
    Approximate(f64),
    End,
}

/// Splits `text` into tokens with their byte offsets. The last is [`Token::End`].
pub fn tokenize(text: &str) -> Result<Vec<(usize, Token)>, Fault> {
    let mut tokens = Vec::new();
    let mut rest = text;
    loop {
        rest = rest.trim_start_matches([' ', '\t', '\x0c', '\r', '\n']);
        let offset = text.len() - rest.len();
        let Some(first) = rest.chars().next() else {
            tokens.push((offset, Token::End));
            return Ok(tokens);
        };
        let (length, token) = next_token(rest, first).map_err(|fault| Fault(offset, fault))?;
        tokens.push((offset, token));
        rest = &rest[length..];
    }
}

fn next_token(rest: &str, first: char) -> Result<(usize, Token), String> {
    let digit_first = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
    if first == '\'' {
        string(rest)
    } else if digit_first(rest.strip_prefix('.').unwrap_or(rest)) {
        let word = &rest[..number_length(rest)];
        let token = number(word).ok_or_else(|| format!("bad number {}", quote(word)))?;
        Ok((word.len(), token))
    } else if is_word_part(first) {
        let word = &rest[..rest.find(|c| !is_word_part(c)).unwrap_or(rest.len())];
        let keyword = KEYWORDS.into_iter().find(|k| k.eq_ignore_ascii_case(word));
        let token = keyword.map_or_else(|| Token::Identifier(word.to_owned()), Token::Fixed);
        Ok((word.len(), token))
    } else if let Some(symbol) = SYMBOLS.into_iter().find(|s| rest.starts_with(s)) {
        Ok((symbol.len(), Token::Fixed(symbol)))
    } else {
        let hint = match first {
            '"' => " (strings take single quotes)",
            '!' => " (write <> or NOT)",
            _ => "",
        };
        Err(format!("unexpected {first:?}{hint}"))
    }
}

fn is_word_part(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '$' | '¢'..='¥' | '€')
}

fn string(rest: &str) -> Result<(usize, Token), String> {
    let mut end = 1;
    loop {
        end += rest[end..].find('\'').ok_or("unclosed string")? + 1;
        if !rest[end..].starts_with('\'') {
            return Ok((end, Token::Text(rest[1..end - 1].replace("''", "'"))));
        }
        end += 1;
    }
}

/// Takes trailing letters too, so that `12ab` is one bad number.
fn number_length(rest: &str) -> usize {
    let hexadecimal = rest.starts_with("0x") || rest.starts_with("0X");
    let mut previous = ' ';
    let ends = |c: char| {
        let exponent_sign = matches!((previous, c), ('e' | 'E', '+' | '-')) && !hexadecimal;
        previous = c;
        !(is_word_part(c) || c == '.' || exponent_sign)
    };
    rest.find(ends).unwrap_or(rest.len())
}

/// Reads a literal in Java's syntax.
fn number(word: &str) -> Option<Token> {
    let word = word.to_ascii_lowercase();
    let digits = word.strip_suffix('l').unwrap_or(&word);
    if let Some(hexadecimal) = digits.strip_prefix("0x") {
        return u64::from_str_radix(hexadecimal, 16).ok().map(Token::Exact);
    }
    if digits.bytes().all(|b| b.is_ascii_digit()) {
        let radix = if digits.starts_with('0') { 8 } else { 10 };
        return u64::from_str_radix(digits, radix).ok().map(Token::Exact);
    }
    let value = match word.strip_suffix('f') {
        Some(single) => f64::from(single.parse::<f32>().ok()?),
        None => word.strip_suffix('d').unwrap_or(&word).parse().ok()?,
    };
    value.is_finite().then_some(Token::Approximate(value))
}

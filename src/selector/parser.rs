use std::collections::HashSet;

use super::{
    Fault,
    lexer::Token,
    like::{MAX_CHARS, Pattern},
};

/// Bounds the recursion of parsing, evaluating and dropping. Chains are flat, so only parentheses
/// and prefix operators nest.
const MAX_DEPTH: usize = 64;

/// A parsed selector, or a part of one.
pub enum Expr {
    Truth(bool),
    Text(String),
    Exact(i64),
    Approximate(f64),
    Identifier(String),
    /// Operators of one precedence, applied from the left.
    Arithmetic(Box<Expr>, Vec<(&'static str, Expr)>),
    Compare(&'static str, Box<[Expr; 2]>),
    Between {
        negated: bool,
        operands: Box<[Expr; 3]>,
    },
    In(String, HashSet<String>),
    Like(String, Pattern),
    IsNull(String),
    Not(Box<Expr>),
    And(Vec<Expr>),
    Or(Vec<Expr>),
}

#[derive(Clone, Copy, PartialEq)]
enum Type {
    Condition,
    Number,
    Text,
}

impl Expr {
    /// Unknown for an identifier.
    fn static_type(&self) -> Option<Type> {
        match self {
            Self::Identifier(_) => None,
            Self::Text(_) => Some(Type::Text),
            Self::Exact(_) | Self::Approximate(_) | Self::Arithmetic(..) => Some(Type::Number),
            _ => Some(Type::Condition),
        }
    }

    fn of_type(self, wanted: Type, offset: usize) -> Parsed {
        if self.static_type().is_none_or(|actual| actual == wanted) {
            return Ok(self);
        }
        let noun = if wanted == Type::Number { "number" } else { "condition" };
        Err(Fault(offset, format!("expected a {noun}")))
    }

    fn negated_if(self, negated: bool) -> Self {
        if negated { Self::Not(Box::new(self)) } else { self }
    }
}

type Parsed<T = Expr> = Result<T, Fault>;
type Rule = fn(&mut Parser) -> Parsed;

/// Parses tokens that end with [`Token::End`]. With no others there is no expression.
pub fn parse(mut tokens: Vec<(usize, Token)>) -> Parsed<Option<Expr>> {
    if tokens.len() == 1 {
        return Ok(None);
    }
    tokens.reverse();
    let mut parser = Parser { tokens, depth: 0, cost: 0 };
    let root = parser.typed(Type::Condition, Parser::or)?;
    match parser.next() {
        (_, Token::End) => Ok(Some(root)),
        (offset, _) => Err(Fault(offset, "expected AND, OR or the end".into())),
    }
}

struct Parser {
    /// In reverse. The end token is never taken off.
    tokens: Vec<(usize, Token)>,
    depth: usize,
    /// Of the patterns so far, which are all matched against each message.
    cost: usize,
}

impl Parser {
    fn peek(&self) -> &(usize, Token) {
        &self.tokens[self.tokens.len() - 1]
    }

    fn next(&mut self) -> (usize, Token) {
        let next = self.peek().clone();
        self.tokens.pop_if(|(_, token)| *token != Token::End);
        next
    }

    fn eat_any(&mut self, words: &[&'static str]) -> Option<&'static str> {
        let word = *words.iter().find(|word| self.peek().1 == Token::Fixed(word))?;
        self.tokens.pop();
        Some(word)
    }

    fn eat(&mut self, word: &'static str) -> bool {
        self.eat_any(&[word]).is_some()
    }

    fn expect(&mut self, word: &'static str) -> Parsed<()> {
        let missing = Fault(self.peek().0, format!("expected {word}"));
        self.eat(word).then_some(()).ok_or(missing)
    }

    fn typed(&mut self, wanted: Type, rule: Rule) -> Parsed {
        let offset = self.peek().0;
        rule(self)?.of_type(wanted, offset)
    }

    fn nested(&mut self, rule: Rule) -> Parsed {
        if self.depth == MAX_DEPTH {
            let fault = format!("more than {MAX_DEPTH} levels of nesting");
            return Err(Fault(self.peek().0, fault));
        }
        self.depth += 1;
        let inner = rule(self);
        self.depth -= 1;
        inner
    }

    fn or(&mut self) -> Parsed {
        self.logical("OR", Self::and, Expr::Or)
    }

    fn and(&mut self) -> Parsed {
        self.logical("AND", Self::not, Expr::And)
    }

    fn logical(
        &mut self,
        word: &'static str,
        operand: Rule,
        join: fn(Vec<Expr>) -> Expr,
    ) -> Parsed {
        let offset = self.peek().0;
        let first = operand(self)?;
        if self.peek().1 != Token::Fixed(word) {
            return Ok(first);
        }
        let mut operands = vec![first.of_type(Type::Condition, offset)?];
        while self.eat(word) {
            operands.push(self.typed(Type::Condition, operand)?);
        }
        Ok(join(operands))
    }

    fn not(&mut self) -> Parsed {
        if !self.eat("NOT") {
            return self.predicate();
        }
        let operand = self.nested(|parser| parser.typed(Type::Condition, Self::not))?;
        Ok(operand.negated_if(true))
    }

    fn predicate(&mut self) -> Parsed {
        let offset = self.peek().0;
        let left = self.sum()?;
        if let Some(operator) = self.eat_any(&["=", "<>"]) {
            return Ok(Expr::Compare(operator, Box::new([left, self.sum()?])));
        }
        if let Some(operator) = self.eat_any(&["<", "<=", ">", ">="]) {
            let left = left.of_type(Type::Number, offset)?;
            let right = self.typed(Type::Number, Self::sum)?;
            return Ok(Expr::Compare(operator, Box::new([left, right])));
        }
        if self.eat("IS") {
            let negated = self.eat("NOT");
            self.expect("NULL")?;
            return Ok(Expr::IsNull(identifier(left, offset)?).negated_if(negated));
        }
        let negated = self.eat("NOT");
        match self.eat_any(&["BETWEEN", "IN", "LIKE"]) {
            Some("BETWEEN") => self.between(left.of_type(Type::Number, offset)?, negated),
            Some("IN") => Ok(Expr::In(identifier(left, offset)?, self.list()?).negated_if(negated)),
            Some(_) => {
                Ok(Expr::Like(identifier(left, offset)?, self.pattern()?).negated_if(negated))
            }
            None if negated => Err(Fault(self.peek().0, "expected BETWEEN, IN or LIKE".into())),
            None => Ok(left),
        }
    }

    fn between(&mut self, value: Expr, negated: bool) -> Parsed {
        let low = self.typed(Type::Number, Self::sum)?;
        self.expect("AND")?;
        let operands = Box::new([value, low, self.typed(Type::Number, Self::sum)?]);
        Ok(Expr::Between { negated, operands })
    }

    fn list(&mut self) -> Parsed<HashSet<String>> {
        self.expect("(")?;
        let mut members = HashSet::from([self.string()?.1]);
        while self.eat(",") {
            members.insert(self.string()?.1);
        }
        self.expect(")")?;
        Ok(members)
    }

    fn pattern(&mut self) -> Parsed<Pattern> {
        let (offset, pattern) = self.string()?;
        let mut escape = None;
        if self.eat("ESCAPE") {
            let (offset, text) = self.string()?;
            let one = text.parse::<char>();
            escape = Some(one.map_err(|_| Fault(offset, "expected one character".into()))?);
        }
        let pattern = Pattern::new(&pattern, escape).map_err(|fault| Fault(offset, fault))?;
        self.cost += pattern.cost();
        if self.cost > MAX_CHARS {
            let fault = format!("patterns with over {MAX_CHARS} characters after a % in all");
            return Err(Fault(offset, fault));
        }
        Ok(pattern)
    }

    fn string(&mut self) -> Parsed<(usize, String)> {
        match self.next() {
            (offset, Token::Text(text)) => Ok((offset, text)),
            (offset, _) => Err(Fault(offset, "expected a string in single quotes".into())),
        }
    }

    fn sum(&mut self) -> Parsed {
        self.arithmetic(&["+", "-"], Self::product)
    }

    fn product(&mut self) -> Parsed {
        self.arithmetic(&["*", "/"], Self::signed)
    }

    fn arithmetic(&mut self, operators: &[&'static str], operand: Rule) -> Parsed {
        let offset = self.peek().0;
        let first = operand(self)?;
        let mut rest = Vec::new();
        while let Some(operator) = self.eat_any(operators) {
            rest.push((operator, self.typed(Type::Number, operand)?));
        }
        if rest.is_empty() {
            return Ok(first);
        }
        Ok(Expr::Arithmetic(Box::new(first.of_type(Type::Number, offset)?), rest))
    }

    fn signed(&mut self) -> Parsed {
        let Some(sign) = self.eat_any(&["+", "-"]) else {
            return self.primary();
        };
        if sign == "-" && self.peek().1 == Token::Exact(i64::MIN.unsigned_abs()) {
            self.next();
            return Ok(Expr::Exact(i64::MIN));
        }
        let operand = self.nested(|parser| parser.typed(Type::Number, Self::signed))?;
        Ok(Expr::Arithmetic(Box::new(Expr::Exact(0)), vec![(sign, operand)]))
    }

    fn primary(&mut self) -> Parsed {
        let (offset, token) = self.next();
        let fault = |text: &str| Fault(offset, text.to_owned());
        Ok(match token {
            Token::Identifier(name) => Expr::Identifier(name),
            Token::Text(text) => Expr::Text(text),
            Token::Exact(n) => Expr::Exact(n.try_into().map_err(|_| fault("too large a number"))?),
            Token::Approximate(n) => Expr::Approximate(n),
            Token::Fixed("TRUE") => Expr::Truth(true),
            Token::Fixed("FALSE") => Expr::Truth(false),
            Token::Fixed("(") => {
                let inner = self.nested(Self::or)?;
                self.expect(")")?;
                inner
            }
            Token::Fixed("NULL") => return Err(fault("expected a value (write IS NULL)")),
            _ => return Err(fault("expected a value")),
        })
    }
}

fn identifier(expr: Expr, offset: usize) -> Parsed<String> {
    match expr {
        Expr::Identifier(name) => Ok(name),
        _ => Err(Fault(offset, "expected a header's or property's name".into())),
    }
}

//! Parses JMS selectors, so that an invalid one is rejected before it reaches a broker.
//!
//! The parser checks syntax only and builds no tree. Its recursion is bounded by the nesting limit, and no
//! input makes it panic.

use std::collections::BTreeMap;

use serde_json::{Number, Value};

#[derive(Clone, Debug, PartialEq)]
enum Token {
    Identifier(String),
    Literal(Value),
    /// An operator, a parenthesis, a comma, or a keyword in upper case.
    Symbol(&'static str),
}

const KEYWORDS: [&str; 9] = [
    "AND", "OR", "NOT", "BETWEEN", "LIKE", "IN", "IS", "NULL", "ESCAPE",
];
/// The tokenizer takes the first match, so an operator precedes its own prefixes.
const OPERATORS: [&str; 14] = [
    "<>", "<=", ">=", "=", "<", ">", "+", "-", "*", "/", "%", "(", ")", ",",
];
const MAX_NESTING_DEPTH: usize = 32;

/// Checks the syntax of `selector`. The error describes the first invalid token.
pub fn validate(selector: &str) -> Result<(), String> {
    let tokens = tokenize(selector)?;
    let mut parser = Parser {
        remaining_tokens: &tokens,
        depth: 0,
    };
    parser.parse_condition()?;
    if parser.remaining_tokens.is_empty() {
        Ok(())
    } else {
        Err(parser.format_unexpected_token("AND or OR"))
    }
}

/// Returns the value of each property, if the valid `selector` is a conjunction of equalities on distinct
/// properties, such as `a = 'x' AND b = 2`. Returns `None` for any other selector.
pub fn parse_equalities(selector: &str) -> Option<BTreeMap<String, Value>> {
    let mut tokens = tokenize(selector).ok()?;
    tokens.retain(|token| !matches!(token, Token::Symbol("(" | ")")));
    let mut properties = BTreeMap::new();
    for term in tokens.split(|token| *token == Token::Symbol("AND")) {
        let (name, value) = match term {
            [Token::Identifier(name), Token::Symbol("="), Token::Literal(value)]
            | [Token::Literal(value), Token::Symbol("="), Token::Identifier(name)] => (name, value.clone()),
            [
                Token::Identifier(name),
                Token::Symbol("="),
                Token::Symbol("-"),
                Token::Literal(Value::Number(number)),
            ] => (name, negate_number(number)?),
            _ => return None,
        };
        // Identifiers such as `JMSType` refer to header fields, not to properties.
        if name.starts_with("JMS") || properties.insert(name.clone(), value).is_some() {
            return None;
        }
    }
    Some(properties)
}

fn negate_number(number: &Number) -> Option<Value> {
    match number.as_i64() {
        Some(integer) => Some(integer.checked_neg()?.into()),
        None => Some((-number.as_f64()?).into()),
    }
}

fn tokenize(selector: &str) -> Result<Vec<Token>, String> {
    let mut tokens = Vec::new();
    let mut remaining_text = selector.trim_start();
    while let Some(next_character) = remaining_text.chars().next() {
        let (token, length) = if let Some(symbol) = OPERATORS
            .iter()
            .find(|symbol| remaining_text.starts_with(**symbol))
        {
            (Token::Symbol(symbol), symbol.len())
        } else if next_character == '\'' {
            scan_quoted(remaining_text, '\'').map(|(text, length)| (Token::Literal(text.into()), length))?
        } else if next_character == '"' {
            scan_quoted(remaining_text, '"').map(|(text, length)| (Token::Identifier(text), length))?
        } else if next_character.is_ascii_digit() || next_character == '.' {
            scan_number(remaining_text)?
        } else if next_character.is_alphabetic() || matches!(next_character, '_' | '$') {
            scan_word(remaining_text)
        } else {
            return Err(format!(
                "`{next_character}` is not a valid character in a selector"
            ));
        };
        tokens.push(token);
        remaining_text = remaining_text[length..].trim_start();
    }
    Ok(tokens)
}

/// Returns the content of the quoted text at the start of `text`, and its length in bytes with the quotes.
/// Two consecutive quotes inside it represent one.
fn scan_quoted(text: &str, quote: char) -> Result<(String, usize), String> {
    let mut content = String::new();
    let mut chars = text.char_indices().skip(1).peekable();
    while let Some((index, character)) = chars.next() {
        if character == quote && chars.next_if(|(_, next)| *next == quote).is_none() {
            return Ok((content, index + 1));
        }
        content.push(character);
    }
    Err(format!("the quote before `{content}` is not closed"))
}

/// Returns the numeric literal at the start of `text`, and its length in bytes.
fn scan_number(text: &str) -> Result<(Token, usize), String> {
    let is_number_character = |index: usize, character: char| {
        character.is_ascii_alphanumeric()
            || character == '.'
            || (matches!(character, '+' | '-') && text[..index].ends_with(['e', 'E']))
    };
    let length = text
        .char_indices()
        .find(|(index, character)| !is_number_character(*index, *character))
        .map_or(text.len(), |(index, _)| index);
    let digits = text[..length].trim_end_matches(['l', 'L']);
    let value = digits
        .parse::<i64>()
        .map(Value::from)
        .or_else(|_| digits.parse::<f64>().map(Value::from));
    let value = value.map_err(|_| format!("`{digits}` is not a number"))?;
    // JSON has no infinity, so the conversion has produced null.
    if value.is_null() {
        return Err(format!("`{digits}` is out of the range of a double"));
    }
    Ok((Token::Literal(value), length))
}

/// Returns the identifier, keyword or boolean at the start of `text`, and its length in bytes.
fn scan_word(text: &str) -> (Token, usize) {
    let length = text
        .find(|character: char| !character.is_alphanumeric() && !matches!(character, '_' | '$'))
        .unwrap_or(text.len());
    let token = match text[..length].to_ascii_uppercase().as_str() {
        "TRUE" => Token::Literal(true.into()),
        "FALSE" => Token::Literal(false.into()),
        upper_case_word => match KEYWORDS.iter().find(|keyword| **keyword == upper_case_word) {
            Some(keyword) => Token::Symbol(keyword),
            None => Token::Identifier(text[..length].to_owned()),
        },
    };
    (token, length)
}

/// A recursive-descent parser. An `accept_*` method consumes the next token if it matches; an `expect_*`
/// method fails if it does not.
struct Parser<'a> {
    remaining_tokens: &'a [Token],
    depth: usize,
}

impl Parser<'_> {
    fn accept_token(&mut self, is_expected: impl Fn(&Token) -> bool) -> bool {
        let is_match = self.remaining_tokens.first().is_some_and(is_expected);
        if is_match {
            self.remaining_tokens = &self.remaining_tokens[1..];
        }
        is_match
    }

    fn accept_symbol(&mut self, symbols: &[&str]) -> bool {
        self.accept_token(|token| matches!(token, Token::Symbol(symbol) if symbols.contains(symbol)))
    }

    fn expect_symbol(&mut self, symbol: &str) -> Result<(), String> {
        if self.accept_symbol(&[symbol]) {
            Ok(())
        } else {
            Err(self.format_unexpected_token(symbol))
        }
    }

    fn expect_string(&mut self) -> Result<(), String> {
        let is_match = self.accept_token(|token| matches!(token, Token::Literal(Value::String(_))));
        if is_match {
            Ok(())
        } else {
            Err(self.format_unexpected_token("a string in single quotes"))
        }
    }

    fn format_unexpected_token(&self, expectation: &str) -> String {
        match self.remaining_tokens.first() {
            None => format!("expected {expectation} at the end"),
            Some(Token::Identifier(name)) => format!("expected {expectation} before `{name}`"),
            Some(Token::Literal(value)) => format!("expected {expectation} before `{value}`"),
            Some(Token::Symbol(symbol)) => format!("expected {expectation} before `{symbol}`"),
        }
    }

    fn parse_condition(&mut self) -> Result<(), String> {
        loop {
            while self.accept_symbol(&["NOT"]) {}
            self.parse_comparison()?;
            if !self.accept_symbol(&["AND", "OR"]) {
                return Ok(());
            }
        }
    }

    fn parse_comparison(&mut self) -> Result<(), String> {
        self.parse_arithmetic()?;
        if self.accept_symbol(&["=", "<>", "<", "<=", ">", ">="]) {
            return self.parse_arithmetic();
        }
        if self.accept_symbol(&["IS"]) {
            self.accept_symbol(&["NOT"]);
            return self.expect_symbol("NULL");
        }
        let is_negated = self.accept_symbol(&["NOT"]);
        if self.accept_symbol(&["BETWEEN"]) {
            self.parse_arithmetic()?;
            self.expect_symbol("AND")?;
            self.parse_arithmetic()
        } else if self.accept_symbol(&["LIKE"]) {
            self.expect_string()?;
            if self.accept_symbol(&["ESCAPE"]) {
                self.expect_string()
            } else {
                Ok(())
            }
        } else if self.accept_symbol(&["IN"]) {
            self.expect_symbol("(")?;
            self.expect_string()?;
            while self.accept_symbol(&[","]) {
                self.expect_string()?;
            }
            self.expect_symbol(")")
        } else if is_negated {
            Err(self.format_unexpected_token("BETWEEN, LIKE or IN"))
        } else {
            Ok(())
        }
    }

    fn parse_arithmetic(&mut self) -> Result<(), String> {
        loop {
            while self.accept_symbol(&["+", "-"]) {}
            self.parse_operand()?;
            if !self.accept_symbol(&["+", "-", "*", "/", "%"]) {
                return Ok(());
            }
        }
    }

    fn parse_operand(&mut self) -> Result<(), String> {
        if self.accept_token(|token| !matches!(token, Token::Symbol(_))) {
            return Ok(());
        }
        if !self.accept_symbol(&["("]) {
            return Err(self.format_unexpected_token("a property or a value"));
        }
        self.depth += 1;
        if self.depth > MAX_NESTING_DEPTH {
            return Err(format!(
                "parentheses are nested more than {MAX_NESTING_DEPTH} levels deep"
            ));
        }
        self.parse_condition()?;
        self.depth -= 1;
        self.expect_symbol(")")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn valid_jms_syntax_is_accepted() {
        for selector in [
            "region = 'EU'",
            "urgent",
            "not (a > 1.5e-3 or b between -1 and 2 * c) AND größe is not null",
            "name NOT LIKE 'it''s\\_%' ESCAPE '\\' OR kind IN ('a', 'b')",
            "\"order-id\" <> 7L",
        ] {
            assert_eq!(validate(selector), Ok(()), "{selector}");
        }
    }

    #[test]
    fn invalid_syntax_is_rejected_with_its_position() {
        for (selector, expected_message) in [
            ("region = ", "a property or a value at the end"),
            ("region == 'EU'", "before `=`"),
            ("region = 'EU", "not closed"),
            ("a = 1) OR (b = 2", "before `)`"),
            ("a != 1", "`!` is not a valid character"),
            ("a = 1e999", "`1e999` is out of the range of a double"),
            ("a = 1 b = 2", "AND or OR before `b`"),
        ] {
            assert!(
                validate(selector).unwrap_err().contains(expected_message),
                "{selector}: {:?}",
                validate(selector)
            );
        }
    }

    #[test]
    fn only_conjunction_of_equalities_parses_to_map() {
        let properties = parse_equalities("(a = 'it''s') and b = -2 AND TRUE = c");
        assert_eq!(json!(properties), json!({"a": "it's", "b": -2, "c": true}));
        for selector in [
            "a = 1 OR b = 2",
            "NOT a = 1",
            "a > 1",
            "a = 1 AND a = 2",
            "JMSType = 'x'",
            "a = b",
        ] {
            assert_eq!(parse_equalities(selector), None, "{selector}");
        }
    }

    #[test]
    fn negative_double_is_parsed_to_nearest_value() {
        let properties = parse_equalities("a = -1.2145456699999999e-300");
        assert_eq!(json!(properties), json!({"a": -1.2145456699999999e-300}));
    }

    proptest::proptest! {
        #[test]
        fn arbitrary_input_does_not_panic(text in "[ae1é'\"(). =+-]{0,12}|\\PC{0,20}") {
            let _ = (validate(&text), parse_equalities(&text));
        }
    }
}

//! Parses YAML, and maps a field path to its line number for error messages.

use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{Spanned, UserMessageFormatter};

/// Parses the non-empty documents of a YAML stream. An error is a line number and a message.
pub(super) fn parse_documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, (u64, String)> {
    // A snippet could show a password. The user supplies the file, so its size is not limited.
    let options = serde_saphyr::options! { with_snippet: false, budget: None };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let line = error.location().map_or(1, |location| location.line());
        (line, error.render_with_formatter(&UserMessageFormatter))
    })
}

/// Returns the line of `field` (such as `spec.send[0].queue`) in a document. If the field is missing, returns
/// the line of its nearest ancestor.
pub(super) fn find_field_line(text: &str, document_index: usize, field: &str) -> u64 {
    let documents: Vec<Spanned<SpanTree>> = parse_documents(text).unwrap_or_default();
    let Some(root) = documents.get(document_index) else {
        return 1;
    };
    let mut line = root.referenced.line();
    let mut tree = &root.value;
    for segment in field.split(['.', '[', ']']).filter(|segment| !segment.is_empty()) {
        let Some(child) = tree.0.iter().find(|child| child.name == segment) else {
            break;
        };
        line = child.line;
        tree = &child.tree;
    }
    line
}

/// The locations of the keys or items of a YAML value. Empty for a scalar.
#[derive(Default)]
struct SpanTree(Vec<SpanNode>);

struct SpanNode {
    /// The key, or the index of a list item.
    name: String,
    line: u64,
    tree: SpanTree,
}

impl<'de> Deserialize<'de> for SpanTree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SpanTree::default())
    }
}

/// Implements `Visitor` methods that ignore a scalar.
macro_rules! visit_scalars {
    ($($method:ident($($value:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $value)?) -> Result<SpanTree, E> {
            Ok(self)
        })*
    };
}

impl<'de> Visitor<'de> for SpanTree {
    type Value = SpanTree;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any value")
    }

    visit_scalars!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str),
        visit_unit(),
        visit_none()
    );

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<SpanTree, A::Error> {
        while let Some(item) = items.next_element::<Spanned<SpanTree>>()? {
            self.0.push(SpanNode {
                name: self.0.len().to_string(),
                line: item.referenced.line(),
                tree: item.value,
            });
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<SpanTree, A::Error> {
        while let Some((key, tree)) = entries.next_entry::<Spanned<String>, SpanTree>()? {
            self.0.push(SpanNode {
                name: key.value,
                line: key.referenced.line(),
                tree,
            });
        }
        Ok(self)
    }
}

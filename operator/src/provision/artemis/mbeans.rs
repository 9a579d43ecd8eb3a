//! The JMX names of a node's addresses, queues, diverts and acceptors.
//!
//! Users' names are always quoted, so they are never read as a pattern or as further keys.

use super::observed::Queue;
use crate::provision::jolokia::Node;

/// Returns the pattern that matches all acceptors.
pub fn format_acceptor_pattern(node: &Node) -> String {
    format!("{},component=acceptors,*", node.mbean)
}

/// Returns the pattern that matches all diverts.
pub fn format_divert_pattern(node: &Node) -> String {
    format!("{},component=addresses,subcomponent=diverts,*", node.mbean)
}

/// Returns the name of the MBean of `address`.
pub fn format_address_mbean(node: &Node, address: &str) -> String {
    format!(
        "{},component=addresses,address={}",
        node.mbean,
        quote_value(address)
    )
}

/// Returns the name of the MBean of `queue`.
pub fn format_queue_mbean(node: &Node, queue: &Queue) -> String {
    format!(
        "{},subcomponent=queues,routing-type={},queue={}",
        format_address_mbean(node, &queue.address),
        quote_value(&queue.routing_type.to_lowercase()),
        quote_value(&queue.name)
    )
}

/// Does what Java's `ObjectName.quote` does.
fn quote_value(value: &str) -> String {
    let mut quoted = String::from('"');
    for character in value.chars() {
        match character {
            '\n' => quoted.push_str("\\n"),
            '\\' | '"' | '*' | '?' => quoted.extend(['\\', character]),
            _ => quoted.push(character),
        }
    }
    quoted.push('"');
    quoted
}

#[cfg(test)]
mod tests {
    #[test]
    fn quoted_value_has_no_wildcard_or_unescaped_quote() {
        assert_eq!(super::quote_value("a\",b=*?\\\n"), r#""a\",b=\*\?\\\n""#);
    }
}

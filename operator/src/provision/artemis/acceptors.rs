//! Decides whether a node's acceptors allow the race in which Artemis corrupts AMQP deliveries.
//!
//! A message reference holds the writer of the link that it is dispatched to, and the link's I/O thread
//! calls that writer later (`MessageReferenceImpl.onDelivery`). If the consumer disconnects in between, the
//! reference goes to another link, whose writer the first thread then calls. That is harmless only if both
//! links have the same thread. Each acceptor has its own threads, so exactly one acceptor may speak AMQP, and
//! it must have one thread. Links of other protocols, browsers and queues with a single link are not affected.

use std::collections::BTreeMap;

use queueside_crds::dialects::artemis::address_settings::format_value;
use serde::Deserialize;
use serde_json::Value;

/// The attributes that [`Acceptor`] is read from.
pub const ATTRIBUTES: [&str; 3] = ["Name", "FactoryClassName", "Parameters"];

/// One of a node's listeners.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Acceptor {
    name: String,
    factory_class_name: String,
    parameters: BTreeMap<String, Value>,
}

impl Acceptor {
    /// Returns the first of `names` that the acceptor's URL has. Later names are deprecated aliases.
    fn get_parameter(&self, names: [&str; 2]) -> Option<String> {
        names
            .iter()
            .find_map(|name| self.parameters.get(*name))
            .map(format_value)
    }

    fn accepts_amqp(&self) -> bool {
        let protocols = self.get_parameter(["protocols", "protocol"]).unwrap_or_default();
        let has_amqp = protocols.is_empty() || protocols.contains("AMQP");
        has_amqp && !self.factory_class_name.contains("InVM")
    }

    fn has_single_thread(&self) -> bool {
        self.get_parameter(["remotingThreads", "nioRemotingThreads"])
            .is_some_and(|count| count == "1")
    }
}

/// Returns what to change in broker.xml if `acceptors` allow the race.
pub fn find_delivery_race(acceptors: &[Acceptor]) -> Option<String> {
    let amqp_acceptors: Vec<&Acceptor> = acceptors
        .iter()
        .filter(|acceptor| acceptor.accepts_amqp())
        .collect();
    let advice = match amqp_acceptors.as_slice() {
        [acceptor] if acceptor.has_single_thread() => return None,
        [acceptor] => format!(
            "add remotingThreads=1 to the URL of the acceptor {:?}",
            acceptor.name
        ),
        [] => {
            "the management login sees no AMQP acceptor, so let it read the acceptors' attributes, and set \
               remotingThreads=1 on the one that speaks AMQP"
                .to_owned()
        }
        _ => {
            let names: Vec<String> = amqp_acceptors
                .iter()
                .map(|acceptor| format!("{:?}", acceptor.name))
                .collect();
            format!(
                "the acceptors {} each speak AMQP on their own threads, so set remotingThreads=1 in the URL of \
                 the one that spec.urls names, and give the others a protocols list without AMQP",
                names.join(", ")
            )
        }
    };
    Some(format!(
        "Artemis can lose a message when an AMQP consumer disconnects, unless all AMQP connections share one \
         thread: {advice}; then restart the broker"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn race_is_ruled_out_only_by_one_amqp_acceptor_with_one_thread() {
        let single_thread = json!({"protocols": "AMQP", "remotingThreads": "1"});
        let core_only = json!({"protocols": "CORE,OPENWIRE"});
        for (parameters, expected_advice) in [
            (vec![&single_thread, &core_only], None),
            (vec![&json!({"nioRemotingThreads": 1})], None),
            (
                vec![&json!({"protocols": "AMQP", "remotingThreads": "12"})],
                Some(r#"acceptor "a0""#),
            ),
            (vec![&core_only, &json!({})], Some(r#"acceptor "a1""#)),
            (
                vec![&single_thread, &json!({"protocols": "CORE,AMQP"})],
                Some(r#""a0", "a1""#),
            ),
            (vec![&single_thread, &single_thread], Some(r#""a0", "a1""#)),
            (vec![], Some("sees no AMQP acceptor")),
        ] {
            let mut acceptors = vec![Acceptor {
                factory_class_name: "InVMAcceptorFactory".into(),
                ..Acceptor::default()
            }];
            for (index, parameters) in parameters.iter().enumerate() {
                let attributes = json!({"Name": format!("a{index}"), "FactoryClassName": "Netty", "Parameters": parameters});
                acceptors.push(serde_json::from_value(attributes).unwrap());
            }
            match (find_delivery_race(&acceptors), expected_advice) {
                (Some(advice), Some(expected)) => assert!(advice.contains(expected), "{advice}"),
                (advice, expected) => assert_eq!(advice.as_deref(), expected, "{parameters:?}"),
            }
        }
    }
}

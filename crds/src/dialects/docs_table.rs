//! Generates the feature table of `docs/brokers.md` from the dialects, and checks that the page contains it.

use queueside_config::Feature;
use serde_json::json;

use super::{Dialect, TopologyFeature, get_dialect};
use crate::key::{Kind, ObjectKey};
use crate::model::{DeadLetters, Destination, Filter, Settings};
use crate::spec::{BrokerSpec, Routing, WhenFull};
use crate::units::{ByteSize, DurationSpec};

const PAGE_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/brokers.md");
const BROKER_TYPES: [&str; 4] = ["RabbitMQ", "Artemis", "ActiveMQClassic", "AMQP"];

const FEATURES: [(&str, Feature); 9] = [
    ("A consumer's `selector`", Feature::Selectors),
    ("Browsing", Feature::Browse),
    ("Transactions", Feature::Transactions),
    ("`Queueside-Delay`", Feature::Delay),
    ("`Queueside-Priority`", Feature::Priority),
    ("`Queueside-TTL`", Feature::TimeToLive),
    ("One consumer for each `Queueside-Group`", Feature::Groups),
    ("`Idempotency-Key`", Feature::DuplicateDetection),
    ("`\"routed\": false`", Feature::UnroutableReported),
];

/// Builds a minimal spec, or with `declares_features` one that declares every optional feature.
fn build_broker_spec(broker_type: &str, declares_features: bool) -> BrokerSpec {
    let mut spec = json!({"type": broker_type, "urls": []});
    if declares_features {
        spec["features"] = json!(FEATURES.map(|(_, feature)| feature));
        spec["amqp"] =
            json!({"duplicateIdProperty": "id", "subscriptionAddress": "{name}", "textAsString": true});
    }
    serde_json::from_value(spec).unwrap()
}

fn format_row(name: &str, is_supported: impl Fn(&dyn Dialect) -> bool) -> String {
    let format_cell = |broker_type| {
        if is_supported(&*get_dialect(&build_broker_spec(broker_type, false))) {
            "yes"
        } else if is_supported(&*get_dialect(&build_broker_spec(broker_type, true))) {
            "if declared"
        } else {
            "no"
        }
    };
    format!("| {name} | {} |\n", BROKER_TYPES.map(format_cell).join(" | "))
}

fn build_topic(routing: Routing, settings: Settings) -> Destination {
    let key = ObjectKey::new(Kind::Topic, "shop", "news");
    Destination {
        key,
        name: "news".into(),
        routing: Some(routing),
        settings,
        dead_letters: DeadLetters::Broker,
        tenant_limits: None,
        queue_type: None,
        address: None,
    }
}

fn format_table() -> String {
    let mut table = format!("| | {} |\n|---|---|---|---|---|\n", BROKER_TYPES.join(" | "));
    for (name, feature) in FEATURES {
        table += &format_row(name, |dialect| dialect.get_capabilities().has(feature));
    }
    table += &format_row("Text as a JMS TextMessage", |dialect| {
        dialect.get_capabilities().text_as_string
    });
    table += &format_row("A user for each Endpoint", |dialect| dialect.can_create_users());

    for (name, settings) in [
        (
            "`maxMessages`, `maxBytes`",
            Settings {
                max_messages: Some(1),
                max_bytes: Some(ByteSize { bytes: 1 }),
                ..Settings::default()
            },
        ),
        (
            "`whenFull: DropOldest`",
            Settings {
                when_full: WhenFull::DropOldest,
                ..Settings::default()
            },
        ),
        (
            "`messageTTL`",
            Settings {
                message_ttl: Some(DurationSpec::seconds(1)),
                ..Settings::default()
            },
        ),
        (
            "`singleActiveConsumer`",
            Settings {
                single_active_consumer: true,
                ..Settings::default()
            },
        ),
    ] {
        let topic = build_topic(Routing::Properties, settings);
        table += &format_row(name, |dialect| dialect.validate_settings(&topic, false).is_ok());
    }
    let build_selector_case = |text: &str| {
        (
            Routing::Properties,
            Filter {
                selector: Some(text.into()),
                subjects: Vec::new(),
            },
        )
    };
    for (name, (routing, filter)) in [
        ("Shared subscription", (Routing::Properties, Filter::default())),
        (
            "… with `subjects`",
            (
                Routing::Subject,
                Filter {
                    selector: None,
                    subjects: vec!["eu.*".into()],
                },
            ),
        ),
        (
            "… with a selector of `=` and `AND`",
            build_selector_case("a = 1 AND b = 'x'"),
        ),
        ("… with any selector", build_selector_case("a > 1 OR b LIKE 'x%'")),
    ] {
        let topic = build_topic(routing, Settings::default());
        table += &format_row(name, |dialect| {
            dialect.build_shared_source(&topic, "queue", &filter).is_ok()
        });
    }
    for (name, feature) in [
        ("`routing: Direct`", TopologyFeature::DirectRouting),
        ("`routing: Fanout`", TopologyFeature::FanoutRouting),
        ("`bindings` on a Queue", TopologyFeature::QueueBindings),
        ("`bindings` on a Topic", TopologyFeature::TopicBindings),
        ("… that form a cycle", TopologyFeature::BindingCycles),
        (
            "A Queue with the name of a Topic that it binds",
            TopologyFeature::SharedNames,
        ),
        ("`queueType`", TopologyFeature::QueueType),
        ("`address`", TopologyFeature::Address),
    ] {
        table += &format_row(name, |dialect| dialect.supports(feature));
    }
    table
}

#[test]
fn documented_feature_table_matches_dialects() {
    let table = format_table();
    let page = std::fs::read_to_string(PAGE_PATH).unwrap();
    assert!(
        page.contains(&format!("\n\n{table}\n")),
        "the table in docs/brokers.md must be:\n\n{table}"
    );
}

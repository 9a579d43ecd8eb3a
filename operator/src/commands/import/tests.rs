//! Tests of what `import` prints for an adapter's listing.

use proptest::prelude::*;
use proptest::{collection, option, sample};
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::manifests::Manifests;
use queueside_crds::model::Filter;
use queueside_crds::spec::{DeadLettering, MAX_BINDINGS, Routing};
use serde_json::{Value, json};

use super::manifest::build_manifest;
use super::selection::select_resolvable;
use crate::provision::{ImportListing, ImportableBinding, ImportableDestination};

const BROKER: &str = "{apiVersion: queueside.dev/v1alpha1, kind: Broker, metadata: {name: main, namespace: mq}, \
    spec: {type: RabbitMQ, urls: ['amqp://mq']}}";

fn build_destination(
    name: &str,
    routing: Option<Routing>,
    bindings: &[(&str, &str)],
) -> ImportableDestination {
    let build_binding = |(topic, subject): &(&str, &str)| ImportableBinding {
        topic: (*topic).to_owned(),
        filter: Filter {
            selector: None,
            subjects: vec![(*subject).to_owned()],
        },
    };
    ImportableDestination {
        name: name.to_owned(),
        routing,
        dead_lettering: DeadLettering::Never,
        bindings: bindings.iter().map(build_binding).collect(),
        ..ImportableDestination::default()
    }
}

/// Returns the specs and the lines about skipped objects, after checking that the printed resources resolve.
fn import_destinations(destinations: Vec<ImportableDestination>) -> (Vec<Value>, Vec<String>) {
    let broker = ObjectKey::new(Kind::Broker, "mq", "main");
    let mut manifests = Manifests::default();
    manifests.add("broker.yaml", BROKER).unwrap();
    let listing = ImportListing {
        destinations,
        skipped: Vec::new(),
    };
    let listing = select_resolvable(
        listing,
        &broker,
        manifests.catalog().get_broker_spec(&broker).unwrap(),
    );

    let mut specs = Vec::new();
    for destination in &listing.destinations {
        let manifest = build_manifest(destination, &broker);
        manifests
            .add("imported.yaml", &serde_saphyr::to_string(&manifest).unwrap())
            .unwrap();
        specs.push(manifest["spec"].clone());
    }
    let catalog = manifests.catalog();
    assert_eq!(catalog.keys().count(), specs.len() + 1);
    for key in catalog.keys().filter(|key| **key != broker) {
        let resolved = catalog.resolve_destination(key).unwrap();
        assert_eq!(resolved.settings_error, None);
        assert_eq!(catalog.resolve_bindings(&resolved).errors, []);
    }
    (specs, listing.skipped.iter().map(ToString::to_string).collect())
}

#[test]
fn bindings_from_one_topic_are_merged_and_invalid_ones_are_named() {
    let bindings = [("Tasks", "b"), ("Tasks", "#"), ("Tasks", ""), ("missing", "a")];
    let (specs, skipped) = import_destinations(vec![
        build_destination("Tasks", Some(Routing::Direct), &[]),
        build_destination("work", None, &bindings),
    ]);
    assert_eq!(specs[1]["bindings"][0]["subjects"], json!(["", "b"]));
    assert_eq!(specs[1]["bindings"].as_array().unwrap().len(), 1);
    assert_eq!(skipped.len(), 2, "{skipped:?}");
    assert!(skipped[0].starts_with(r#"binding "Tasks -> work (#)": "#) && skipped[0].contains("wildcards"));
    assert_eq!(
        skipped[1],
        r#"binding "missing -> work (a)": its source is not imported"#
    );
}

#[test]
fn queue_with_dead_letter_suffix_is_imported_or_named() {
    for (dead_lettering, dead_letter_queue, expected_reason) in [
        (DeadLettering::Queue, Some("orders.dlq"), None),
        (DeadLettering::Queue, None, Some("default dead-letter queue")),
        (
            DeadLettering::Never,
            None,
            Some("set deadLetterQueue: orders.dlq"),
        ),
    ] {
        let source = ImportableDestination {
            dead_lettering,
            dead_letter_queue: dead_letter_queue.map(str::to_owned),
            ..build_destination("orders", None, &[])
        };
        let (specs, skipped) = import_destinations(vec![source, build_destination("orders.dlq", None, &[])]);
        assert_eq!(specs.len() + skipped.len(), 2);
        assert_eq!(skipped.len(), usize::from(expected_reason.is_some()));
        assert!(
            expected_reason.is_none_or(|reason| skipped[0].contains(reason)),
            "{skipped:?}"
        );
    }
}

#[test]
fn bindings_beyond_limit_are_named() {
    let topic_names = Vec::from_iter((0..=MAX_BINDINGS).map(|index| format!("t{index:04}")));
    let bindings = Vec::from_iter(topic_names.iter().map(|name| (name.as_str(), "a")));
    let topics = topic_names
        .iter()
        .map(|name| build_destination(name, Some(Routing::Subject), &[]));
    let (_, skipped) = import_destinations(
        topics
            .chain([build_destination("all", None, &bindings)])
            .collect(),
    );
    assert_eq!(
        skipped,
        [r#"binding "t1024 -> all (a)": a resource has at most 1024 bindings"#]
    );
}

#[test]
fn control_characters_in_skipped_name_are_escaped() {
    let (_, skipped) = import_destinations(vec![build_destination("a\nkind: \u{1b}", None, &[])]);
    assert!(
        skipped[0].starts_with(r#"Queue "a\nkind: \u{1b}": "#),
        "{skipped:?}"
    );
}

const NAMES: &[&str] = &["a", "a.dlq", "a.dlq.dlq", "B b", "amq.topic", "amq.gen-1", ".."];

fn generate_destination() -> impl Strategy<Value = ImportableDestination> {
    let routings = vec![Routing::Subject, Routing::Direct, Routing::Fanout];
    let subjects = sample::select(&["x", "#", "", "x*", "no", "1.0"][..]);
    (
        sample::select(NAMES),
        option::of(sample::select(routings)),
        collection::btree_set((sample::select(NAMES), subjects), 0..4),
        option::of(option::of(sample::select(NAMES))),
    )
        .prop_map(
            |(name, routing, bindings, dead_letter_queue)| ImportableDestination {
                dead_lettering: dead_letter_queue.map_or(DeadLettering::Never, |_| DeadLettering::Queue),
                dead_letter_queue: dead_letter_queue
                    .flatten()
                    .filter(|queue| *queue != name)
                    .map(str::to_owned),
                ..build_destination(name, routing, &Vec::from_iter(bindings))
            },
        )
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_destination_and_binding_is_imported_or_named(mut destinations in collection::vec(generate_destination(), 0..8)) {
        destinations.sort_by_key(|destination| (destination.name.clone(), destination.routing.is_some()));
        destinations.dedup_by_key(|destination| (destination.name.clone(), destination.routing.is_some()));
        let (specs, skipped) = import_destinations(destinations.clone());
        for destination in &destinations {
            let name = &destination.name;
            let is_named = |prefix: String| skipped.iter().any(|line| line.starts_with(&prefix));
            let spec = specs.iter().find(|spec| spec["name"] == *name && spec["routing"] == json!(destination.routing));
            let kind = destination.routing.map_or("Queue", |_| "Topic");
            prop_assert_ne!(spec.is_some(), is_named(format!("{kind} \"{name}\"")));

            let entries = spec.and_then(|spec| spec["bindings"].as_array()).into_iter().flatten();
            let imported_count: usize = entries.map(|entry| entry["subjects"].as_array().unwrap().len()).sum();
            let named_count = destination.bindings.iter().filter(|binding| {
                is_named(format!("binding \"{} -> {name} ({})\"", binding.topic, binding.filter.subjects[0]))
            });
            prop_assert!(imported_count + named_count.count() >= destination.bindings.len());
        }
    }
}

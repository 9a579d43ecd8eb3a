//! Property test of the catalog. The operator reconciles only the keys that a change reports, so the report
//! must include every key whose resolution changed.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, option, sample};
use queueside_crds::catalog::{Catalog, Entry};
use queueside_crds::key::{Kind, ObjectKey};
use queueside_crds::resolve::UserProvisioning;
use queueside_crds::resource::Spec;

use crate::parse_key;

const TENANT_FIELDS: &[&str] = &[
    "",
    "tenants: [{namespaceSelector: {}}]",
    "tenants: [{namespaceSelector: {}, namePrefix: ''}]",
    "tenants: [{namespaceSelector: {matchLabels: {team: x}}, queueLimits: {maxMessages: 1}}]",
];
const DESTINATION_FIELDS: &[&str] = &[
    "",
    "name: b.x",
    "deadLetterQueue: 'y'",
    "name: b.x.dlq",
    "address: b.x",
    "name: b.x, deadLettering: Never, bindings: [{topic: x, namespace: a}]",
    "bindings: [{topic: x, namespace: a}, {topic: x, namespace: b}], allow: [{namespace: b, verbs: [bind]}]",
    "allow: [{namespace: a, verbs: [request, receive]}, {namespace: b, verbs: [request, receive]}]",
];
const ENDPOINT_SPECS: &[&str] = &[
    "request: [{queue: x, namespace: a}]",
    "request: [{queue: x, namespace: b}], credentials: [{brokerRef: {name: x, namespace: a}, secretRef: {name: x}}]",
    "receive: [{queue: x}]",
    "send: [{topic: x}]",
    "receive: [{queue: x, namespace: b, deadLetters: true}]",
    "receive: [{topic: x, namespace: a, subscription: {name: s}}]",
    "receive: [{topic: x, namespace: a, subscription: {name: s}, selector: 'n = 1'}]",
];

#[derive(Clone, Debug)]
enum Change {
    PutEntry(ObjectKey, Option<Entry>),
    AssignIdentity(ObjectKey, &'static str),
    SetLabel(&'static str, bool),
}

fn generate_put(
    kind: Kind,
    namespaced_names: &'static [&str],
    specs: impl Strategy<Value = String>,
) -> impl Strategy<Value = Change> {
    (
        sample::select(namespaced_names),
        option::weighted(0.9, (specs, 0..3i64)),
    )
        .prop_map(move |(namespaced_name, entry)| {
            let entry = entry.map(|(spec, created)| {
                let spec =
                    Spec::from_value(kind, &serde_saphyr::from_str(&format!("{{{spec}}}")).unwrap()).unwrap();
                Entry {
                    spec,
                    created,
                    assigned_name: None,
                }
            });
            Change::PutEntry(parse_key(kind, namespaced_name), entry)
        })
}

fn generate_change() -> impl Strategy<Value = Change> {
    const BROKERS: &[&str] = &["a/x", "a/y"];
    const NAMES: &[&str] = &["a/x", "a/y", "b/x", "b/y"];
    let broker_specs = sample::select(TENANT_FIELDS)
        .prop_map(|fields| format!("type: RabbitMQ, urls: ['amqp://mq'], {fields}"));
    let generate_destination_spec = || {
        (
            sample::select(&["x", "x", "y"][..]),
            sample::select(DESTINATION_FIELDS),
        )
            .prop_map(|(broker, fields)| format!("brokerRef: {{name: '{broker}', namespace: a}}, {fields}"))
    };
    prop_oneof![
        2 => generate_put(Kind::Broker, BROKERS, broker_specs),
        4 => generate_put(Kind::Queue, NAMES, generate_destination_spec()),
        2 => generate_put(Kind::Topic, &["a/x", "b/x"], generate_destination_spec()),
        4 => generate_put(Kind::Endpoint, NAMES, sample::select(ENDPOINT_SPECS).prop_map(str::to_owned)),
        1 => (sample::select(BROKERS), sample::select(&["1", "2"][..]))
            .prop_map(|(namespaced_name, identity)| Change::AssignIdentity(parse_key(Kind::Broker, namespaced_name), identity)),
        1 => any::<bool>().prop_map(|has_label| Change::SetLabel("b", has_label)),
    ]
}

/// Resolves every resource, and returns the results in a comparable form.
fn resolve_all(catalog: &Catalog) -> BTreeMap<ObjectKey, String> {
    let resolve_key = |key: &ObjectKey| match key.kind {
        Kind::Endpoint => format!(
            "{:?}",
            catalog.resolve_endpoint(key, UserProvisioning::Managed("test"))
        ),
        _ => {
            let resolved = catalog.resolve_destination(key);
            // The grantees of a Topic can also change with the labels of a namespace that does not bind it.
            let bindings = resolved
                .as_ref()
                .map(|resolved| catalog.resolve_bindings(resolved));
            let bindings =
                bindings.map(|bindings| (bindings.set.bindings, bindings.set.prune_scope, bindings.errors));
            format!("{resolved:?} {bindings:?}")
        }
    };
    catalog
        .keys()
        .map(|key| (key.clone(), resolve_key(key)))
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn change_reports_every_affected_key_and_keeps_name_owners_unique(changes in collection::vec(generate_change(), 40)) {
        let mut catalog = Catalog::default();
        let mut old_resolutions = BTreeMap::new();
        for change in changes {
            let affected_keys = match change.clone() {
                Change::PutEntry(key, entry) => catalog.put_entry(&key, entry),
                Change::AssignIdentity(key, identity) => catalog.assign_name(&key, identity),
                Change::SetLabel(name, has_label) => catalog.put_labels(name, has_label.then(|| [("team".into(), "x".into())].into())),
            };
            let new_resolutions = resolve_all(&catalog);
            for (key, resolution) in &new_resolutions {
                prop_assert!(old_resolutions.get(key) == Some(resolution) || affected_keys.contains(key), "{change:?} also changed {key}");
            }
            old_resolutions = new_resolutions;

            let mut owners = BTreeMap::new();
            for resolved in catalog.keys().filter_map(|key| catalog.resolve_destination(key).ok()) {
                let broker = catalog.get_entry(&resolved.broker).and_then(|entry| entry.assigned_name.clone()).unwrap_or(resolved.broker.to_namespaced_name());
                let key = resolved.destination.key;
                if let Some(queue) = owners.insert((broker, resolved.destination.name), key.clone()) {
                    prop_assert!(queue.kind == Kind::Queue && catalog.list_bound_topics(&queue).any(|topic| topic == key));
                }
            }
        }
    }
}

//! Lists the names that a resource refers to, and words the warning for one that cannot be found.
//!
//! A warning about another namespace is the same whether the object is missing or does not admit the referrer.

use std::collections::BTreeSet;

use queueside_crds::key::{Kind, ObjectKey, is_dns_label, is_dns_name};
use queueside_crds::resource::Spec;
use queueside_crds::spec::{EndpointSpec, MAX_ENTRIES, Verb};
use queueside_crds::suggestion::format_suggestion;

/// A name of another object in a resource.
#[derive(Clone, Debug)]
pub struct Reference {
    /// Where the name is, such as `spec.send[0]`.
    pub field: String,
    pub target: ObjectKey,
    /// What a Queue or Topic in another namespace must allow.
    pub verb: Option<Verb>,
}

impl Reference {
    pub fn new(field: impl Into<String>, target: ObjectKey, verb: Option<Verb>) -> Self {
        Self {
            field: field.into(),
            target,
            verb,
        }
    }

    /// Says that an object in `namespace` cannot find the target.
    pub fn format_warning(&self, namespace: &str) -> String {
        let ObjectKey {
            kind,
            namespace: target_namespace,
            name,
        } = &self.target;
        let detail = match (kind, self.verb) {
            (Kind::Endpoint, _) => "; pods wait until it is ready".to_owned(),
            _ if **target_namespace == *namespace => String::new(),
            (_, Some(verb)) => format!(" whose allow grants {verb} to namespace {namespace:?}"),
            (_, None) => format!(" whose tenants include namespace {namespace:?}"),
        };
        format!(
            "{}: there is no {kind} {name:?} in namespace {target_namespace:?}{detail}",
            self.field
        )
    }
}

/// Lists the references in `spec`, the spec of `key`. A repeated one is listed at its first field.
pub fn list_references(key: &ObjectKey, spec: &Spec) -> Vec<Reference> {
    let mut references = Vec::new();
    let mut listed_targets = BTreeSet::new();
    let mut add_reference = |field: String, target: ObjectKey, verb: Option<Verb>| {
        // The schema is checked after the webhook, and an invalid name must not become part of a URL.
        let is_valid = is_dns_label(&target.namespace) && is_dns_name(&target.name);
        if is_valid && listed_targets.insert((target.clone(), verb.map(|verb| verb.to_string()))) {
            references.push(Reference::new(field, target, verb));
        }
    };
    match spec {
        Spec::Broker(spec) => {
            for secret_ref in spec.list_secret_refs() {
                add_reference("spec".into(), secret_ref.resolve_key(key), None);
            }
        }
        Spec::Destination(spec) => {
            add_reference("spec.brokerRef".into(), spec.broker_ref.resolve_key(key), None);
            if let Some(name) = &spec.dead_letter_queue {
                let queue = key.resolve_reference(Kind::Queue, None, name);
                add_reference("spec.deadLetterQueue".into(), queue, None);
            }
            for (index, binding) in spec.bindings.iter().enumerate() {
                add_reference(
                    format!("spec.bindings[{index}]"),
                    binding.resolve_key(key),
                    Some(Verb::Bind),
                );
            }
        }
        Spec::Endpoint(spec) => {
            for (verb, targets) in [
                (
                    Verb::Send,
                    Vec::from_iter(spec.send.iter().map(|entry| entry.target())),
                ),
                (
                    Verb::Request,
                    Vec::from_iter(spec.request.iter().map(|entry| entry.target())),
                ),
                (
                    Verb::Receive,
                    Vec::from_iter(spec.receive.iter().map(|entry| entry.target())),
                ),
            ] {
                for (index, target) in targets.into_iter().enumerate() {
                    add_reference(
                        format!("spec.{verb}[{index}]"),
                        target.resolve_key(key),
                        Some(verb),
                    );
                }
            }
            for (index, credentials) in spec.credentials.iter().enumerate() {
                let field = format!("spec.credentials[{index}]");
                add_reference(
                    format!("{field}.brokerRef"),
                    credentials.broker_ref.resolve_key(key),
                    None,
                );
                add_reference(
                    format!("{field}.secretRef"),
                    credentials.secret_ref.resolve_key(key),
                    None,
                );
            }
        }
    }
    references
}

/// Yields a warning for each name in `reply.queues` that is not the name of a queue under `send`.
pub fn check_reply_queues(spec: &EndpointSpec) -> impl Iterator<Item = String> {
    let queue_entries = spec
        .send
        .iter()
        .take(MAX_ENTRIES)
        .filter(|entry| entry.queue.is_some());
    let send_names: BTreeSet<&str> = queue_entries.map(|entry| entry.target().alias()).collect();
    let entries = spec.receive.iter().enumerate();
    let names = entries.flat_map(|(index, entry)| entry.reply.queues.iter().map(move |name| (index, name)));
    names.filter_map(move |(index, name)| {
        if send_names.contains(name.as_str()) {
            return None;
        }
        let suggestion = format_suggestion(name, &send_names);
        Some(format!(
            "spec.receive[{index}].reply.queues: there is no queue {name:?} under send{suggestion}"
        ))
    })
}

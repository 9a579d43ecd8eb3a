//! The rules for `routing`, `queueType`, `address`, built-in topics and filters that hold on every broker.

use super::destination::NameClaim;
use crate::dialects::{TopologyFeature, get_dialect};
use crate::error::{Reason, ResourceError};
use crate::model::{Destination, Filter};
use crate::spec::{BrokerSpec, DeletionPolicy, Routing};
use crate::subjects;

const MAX_SUBJECT_BYTES: usize = 255;

/// Fails with `Unsupported` unless the broker has `feature`.
pub(super) fn require_feature(
    broker_spec: &BrokerSpec,
    feature: TopologyFeature,
) -> Result<(), ResourceError> {
    let dialect = get_dialect(broker_spec);
    if dialect.supports(feature) {
        return Ok(());
    }
    let (field, advice) = match feature {
        TopologyFeature::DirectRouting => ("routing: Direct", "use Subject or Properties"),
        TopologyFeature::FanoutRouting => ("routing: Fanout", "use Properties"),
        TopologyFeature::QueueBindings => ("bindings on a Queue", "subscribe to the Topic in an Endpoint"),
        TopologyFeature::TopicBindings => ("bindings on a Topic", "subscribe to both Topics in an Endpoint"),
        TopologyFeature::BindingCycles => ("a cycle of bindings", "messages would circulate without end"),
        TopologyFeature::QueueType => ("queueType", "remove it"),
        TopologyFeature::Address => ("address", "remove it"),
        TopologyFeature::SharedNames => ("a Queue with the name of a Topic", "use another name"),
    };
    Err(ResourceError::unsupported(field, broker_spec.broker_type, advice))
}

/// Rejects the `routing`, `queueType`, `address` or `deletionPolicy` of `destination` if its broker cannot apply it.
pub(super) fn validate_topology(
    destination: &Destination,
    claim: &NameClaim<'_>,
) -> Result<(), ResourceError> {
    let broker_spec = claim.scope.spec;
    let features = [
        (
            TopologyFeature::DirectRouting,
            destination.routing == Some(Routing::Direct),
        ),
        (
            TopologyFeature::FanoutRouting,
            destination.routing == Some(Routing::Fanout),
        ),
        (TopologyFeature::QueueType, claim.spec.queue_type.is_some()),
        (TopologyFeature::Address, claim.spec.address.is_some()),
    ];
    for (feature, is_used) in features {
        if is_used {
            require_feature(broker_spec, feature)?;
        }
    }
    let Some(built_in_routing) = get_dialect(broker_spec).get_built_in_routing(&destination.name) else {
        return Ok(());
    };
    let name = &destination.name;
    if destination.routing != Some(built_in_routing) {
        let message = format!("the broker's built-in topic {name} requires routing: {built_in_routing:?}");
        return Err(ResourceError::new(Reason::Invalid, message));
    }
    if claim.spec.deletion_policy == DeletionPolicy::Delete {
        let field = format!("deletionPolicy: Delete on the built-in topic {name}");
        return Err(ResourceError::unsupported(
            field,
            broker_spec.broker_type,
            "use Retain",
        ));
    }
    Ok(())
}

/// Rejects a `filter` that the `routing` of `topic` cannot apply. `subjects_field` is the path of `filter.subjects`.
pub(super) fn validate_filter(
    filter: &Filter,
    topic: &Destination,
    subjects_field: &str,
) -> Result<(), ResourceError> {
    let key = &topic.key;
    let routing = topic.routing.unwrap_or_default();
    let message = if !filter.subjects.is_empty() && !routing.uses_subjects() {
        format!("{subjects_field} requires routing: Subject or Direct on {key}")
    } else if filter.selector.is_some() && routing == Routing::Fanout {
        format!("selector cannot be used with routing: Fanout on {key}, which does not filter")
    } else if filter.subjects.is_empty() && routing == Routing::Direct {
        format!("{subjects_field} is required with routing: Direct on {key}: list the exact subjects")
    } else {
        return filter.subjects.iter().try_for_each(|subject| {
            validate_subject(subject, routing).map_err(|cause| {
                let message = format!("{subjects_field}: {subject:?} cannot be used on {key}: {cause}");
                ResourceError::new(Reason::Invalid, message)
            })
        });
    };
    Err(ResourceError::new(Reason::Invalid, message))
}

fn validate_subject(subject: &str, routing: Routing) -> Result<(), String> {
    if subject.len() > MAX_SUBJECT_BYTES {
        return Err(format!(
            "it has {} bytes, and the limit is {MAX_SUBJECT_BYTES}",
            subject.len()
        ));
    }
    match routing {
        Routing::Direct if subjects::has_wildcard(subject) => {
            Err("routing: Direct matches exact subjects, and wildcards require routing: Subject".into())
        }
        Routing::Subject if !subjects::is_valid_pattern(subject) => {
            Err(format!("it {}", subjects::PATTERN_RULE))
        }
        _ => Ok(()),
    }
}

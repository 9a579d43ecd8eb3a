//! Resolves the entries of an Endpoint's `receive`: the source, the dead-letter strategy and the permissions.
//!
//! An entry's permissions are recorded only after it has passed every validation.

use queueside_config::{DeadLetter, DestinationKind, Feature, PushConfig, PushFormat, ReceiveConfig};

use super::ResolvedDestination;
use super::broker::TenantScope;
use super::endpoint::Resolver;
use crate::dialects::get_dialect;
use crate::error::{Reason, ResourceError};
use crate::key::Kind;
use crate::model::{
    DeadLetters, Destination, EntryAccess, EntryId, EntryList, Permissions, Subscription, SubscriptionQueue,
    Usage,
};
use crate::spec::{Push, Receive, ReplyTo, Verb};

/// What an entry consumes.
pub(super) enum Source {
    /// A queue or a dead-letter queue, by its name on the broker.
    Queue(String),
    /// The durable queue of a Shared subscription.
    Shared(Box<Subscription>),
    /// A subscription that exists only while the pod is connected.
    PerPod,
}

impl Resolver<'_> {
    /// Resolves `spec.receive[index]`.
    pub(super) fn resolve_receive(&mut self, index: usize, entry: &Receive) -> Result<(), ResourceError> {
        let target = self.resolve_target(entry.target())?;
        let scope =
            match self
                .catalog
                .authorize(self.key, &target.destination.key, &target.broker, Verb::Receive)
            {
                Ok(scope) => scope,
                Err(error) => {
                    self.revoke_subscription(entry, &target);
                    return Err(error);
                }
            };
        // The API server cannot validate a selector, and one invalid entry must not disable the others.
        if let Err(error) = entry.validate(&self.spec.send) {
            return Err(ResourceError::new(Reason::Invalid, error.to_string()));
        }

        let (initial_delay, max_delay) = entry.retry.get_delay_bounds();
        let mut config = ReceiveConfig {
            no_local: entry.no_local,
            prefetch: entry.prefetch,
            retry_initial_ms: initial_delay.millis,
            retry_max_ms: max_delay.millis,
            retry_ordered: entry.retry.ordered.unwrap_or(true),
            lease_ms: entry.lease.map(|lease| lease.millis),
            reply: self.build_reply_rules(entry, &target, &scope)?,
            push: entry.push.as_ref().map(build_push_config),
            ..ReceiveConfig::default()
        };
        let source = self.resolve_source(entry, &target, &scope, &mut config)?;
        self.configure_dead_lettering(entry, &target, &scope, &mut config);
        describe_broker_queue(entry, &target, &scope, &mut config);
        config.keyless_exchanges = self.catalog.list_keyless_topics(&target.destination.key);
        config.is_fed_by_topics =
            !entry.dead_letters && self.catalog.list_bound_topics(&target.destination.key).count() > 0;
        validate_features(&config, &scope)?;

        self.grant_receive_access(index, entry, &target, source, &config);
        let destination_config = self.register_destination(&target, &scope)?;
        config.destination = queueside_config::Destination {
            kind: if entry.is_subscription() {
                DestinationKind::Topic
            } else {
                DestinationKind::Queue
            },
            required_features: list_required_features(&config),
            terminus: config.destination.terminus,
            ..destination_config
        };
        let name = entry.target().alias().to_owned();
        self.resolved.config.receive.insert(name, config);
        Ok(())
    }

    /// Determines what `entry` consumes, and sets the fields of `config` that say how to attach to it.
    fn resolve_source(
        &self,
        entry: &Receive,
        target: &ResolvedDestination,
        scope: &TenantScope<'_>,
        config: &mut ReceiveConfig,
    ) -> Result<Source, ResourceError> {
        let destination = &target.destination;
        let queue = if entry.dead_letters {
            self.resolve_dead_letter_source(target)?
        } else if destination.routing.is_none() {
            destination.name.clone()
        } else {
            return self.resolve_subscription(entry, destination, scope, config);
        };
        let dialect = get_dialect(scope.spec);
        let addressed_terminus = if entry.dead_letters {
            self.find_named_dead_letter_queue(target)
                .and_then(|queue| dialect.build_addressed_terminus(&queue))
        } else {
            dialect.build_addressed_terminus(destination)
        };
        config.destination.terminus =
            addressed_terminus.unwrap_or_else(|| dialect.build_queue_source(&queue));
        config.selector = entry.selector.clone();
        config.queue_name = Some(queue.clone());
        Ok(Source::Queue(queue))
    }

    /// Returns the name of `target`'s dead-letter queue, if the Endpoint is authorized to consume it.
    fn resolve_dead_letter_source(&self, target: &ResolvedDestination) -> Result<String, ResourceError> {
        let key = &target.destination.key;
        if let Some(queue_key) = self.catalog.get_dead_letter_queue_key(key) {
            self.catalog
                .authorize(self.key, &queue_key, &target.broker, Verb::Receive)?;
        } else if key.kind == Kind::Topic && key.namespace != self.key.namespace {
            let message = format!(
                "deadLetters: all subscriptions of {key} share one dead-letter queue, so only namespace {} may receive from it",
                key.namespace
            );
            return Err(ResourceError::new(Reason::NotPermitted, message));
        }
        let Some(queue) = target.destination.dead_letters.get_queue_name() else {
            let message = format!("deadLetters: {key} has no dead-letter queue that queueside manages");
            return Err(ResourceError::new(Reason::Unsupported, message));
        };
        Ok(queue.to_owned())
    }

    /// Returns the queue that `target` names in `deadLetterQueue`.
    pub(super) fn find_named_dead_letter_queue(&self, target: &ResolvedDestination) -> Option<Destination> {
        let key = self.catalog.get_dead_letter_queue_key(&target.destination.key)?;
        Some(self.catalog.resolve_destination(&key).ok()?.destination)
    }

    /// Sets the dead-letter strategy and the delivery limit of `config`.
    fn configure_dead_lettering(
        &self,
        entry: &Receive,
        target: &ResolvedDestination,
        scope: &TenantScope<'_>,
        config: &mut ReceiveConfig,
    ) {
        config.dead_letter = match &target.destination.dead_letters {
            _ if entry.dead_letters => DeadLetter::Refuse,
            DeadLetters::Own(queue) | DeadLetters::Shared(queue) => {
                get_dialect(scope.spec).get_dead_letter_strategy(queue)
            }
            _ if config.per_pod => DeadLetter::Reject,
            DeadLetters::Broker => DeadLetter::Reject,
            DeadLetters::Never => DeadLetter::Refuse,
        };
        if let DeadLetter::Forward { to } = &mut config.dead_letter
            && let Some(queue) = self.find_named_dead_letter_queue(target)
            && let Some(terminus) = get_dialect(scope.spec).build_addressed_terminus(&queue)
        {
            *to = terminus;
        }
        // The broker moves a rejected message to the same queue, which needs no send permission.
        if matches!(config.dead_letter, DeadLetter::Forward { .. })
            && self.has_managed_user(scope)
            && !self.may_forward_dead_letters(target)
        {
            config.dead_letter = DeadLetter::Reject;
        }
        config.max_deliveries = match self.catalog.get_destination_spec(&target.destination.key) {
            Some(spec) if config.dead_letter != DeadLetter::Refuse => Some(spec.max_deliveries),
            _ => None,
        };
    }

    /// Returns true if the Endpoint may send to `target`'s dead-letter queue. Forwarding needs the permission to
    /// send any message, which a `deadLetterQueue` must grant in its `allow`.
    fn may_forward_dead_letters(&self, target: &ResolvedDestination) -> bool {
        let Some(queue_key) = self.catalog.get_dead_letter_queue_key(&target.destination.key) else {
            return true;
        };
        self.catalog
            .authorize(self.key, &queue_key, &target.broker, Verb::Send)
            .is_ok()
    }

    /// Records the entry's permissions, and the subscription to provision for it.
    fn grant_receive_access(
        &mut self,
        index: usize,
        entry: &Receive,
        target: &ResolvedDestination,
        source: Source,
        config: &ReceiveConfig,
    ) {
        let destination = &target.destination;
        let mut permissions = Permissions {
            reply_to: entry.get_reply_scope(),
            ..Permissions::default()
        };
        if permissions.reply_to >= ReplyTo::Endpoints {
            permissions.reply_destinations.insert(destination.name.clone());
            permissions.requesters.extend(self.list_requesters(target));
        }
        if matches!(config.dead_letter, DeadLetter::Forward { .. })
            && let Some(dead_letter_queue) = destination.dead_letters.get_queue_name()
        {
            permissions.send_queues.insert(dead_letter_queue.to_owned());
        }

        permissions.add_queue_address(destination);
        if let Some(queue) = self.find_named_dead_letter_queue(target) {
            permissions.add_queue_address(&queue);
        }

        let mut subscription_to_provision = None;
        let usage = match source {
            Source::Queue(queue) => {
                permissions.receive_queues.insert(queue);
                if entry.dead_letters {
                    Usage::ReceiveDeadLetters
                } else {
                    Usage::Receive
                }
            }
            Source::PerPod => {
                permissions.per_pod_topics.insert(destination.name.clone());
                Usage::PerPodSubscription
            }
            Source::Shared(subscription) => {
                let queue = SubscriptionQueue {
                    topic: destination.name.clone(),
                    queue: subscription.queue.clone(),
                };
                permissions.subscriptions.insert(queue.clone());
                match &target.settings_error {
                    None => subscription_to_provision = Some(*subscription),
                    Some(error) => {
                        let message = format!("{} is not ready: {error}", destination.key);
                        self.resolved
                            .errors
                            .push(ResourceError::new(Reason::Waiting, message));
                    }
                }
                Usage::SharedSubscription(queue)
            }
        };
        // A Shared subscription has reported the error above, and dead letters can always be read.
        let usage_needs_settings = matches!(usage, Usage::Receive | Usage::PerPodSubscription);
        self.get_or_create_access(&target.broker).add_entry(EntryAccess {
            id: EntryId {
                list: EntryList::Receive,
                name: entry.target().alias().to_owned(),
            },
            index,
            destination: destination.clone(),
            usage,
            permissions,
            subscription: subscription_to_provision,
            dead_letter: Some(config.dead_letter.clone()),
            settings_error: target.settings_error.clone().filter(|_| usage_needs_settings),
        });
    }
}

/// Replaces the dead-letter strategy of a resolved entry, and updates the fields that depend on it.
pub(super) fn override_dead_letter(config: &mut ReceiveConfig, dead_letter: DeadLetter) {
    if dead_letter == DeadLetter::Refuse {
        config.max_deliveries = None;
    }
    // An adapter replaces the broker's dead-lettering with a copy only where the broker's can lose the message.
    config.is_reject_lossy |=
        matches!(dead_letter, DeadLetter::Forward { .. }) && dead_letter != config.dead_letter;
    config.dead_letter = dead_letter;
    config.destination.required_features = list_required_features(config);
}

fn build_push_config(push: &Push) -> PushConfig {
    PushConfig {
        url: push.url.clone(),
        concurrency_min: push.concurrency.min,
        concurrency_max: push.concurrency.max,
        timeout_ms: push.timeout.millis,
        transacted: push.transacted,
        error_url: push.error_url.clone(),
        format: push.format,
        headers: push.headers.clone(),
    }
}

/// Sets the fields of `config` that describe the broker's own handling of unsettled messages and dead letters.
fn describe_broker_queue(
    entry: &Receive,
    target: &ResolvedDestination,
    scope: &TenantScope<'_>,
    config: &mut ReceiveConfig,
) {
    let dialect = get_dialect(scope.spec);
    let destination = &target.destination;
    config.link_properties = dialect.get_receiver_link_properties(&destination.settings);
    config.is_dead_letter_queue = entry.dead_letters;
    // An address that other queues share keeps its own delivery limit.
    config.has_unmanaged_delivery_limit =
        destination.address.is_some() || dialect.has_unmanaged_delivery_limit(&destination.dead_letters);
    let has_single_source =
        destination.routing.is_none() && matches!(destination.dead_letters, DeadLetters::Own(_));
    if entry.dead_letters && has_single_source {
        config.dead_letter_source = Some(destination.name.clone());
    }
}

/// Rejects a selector or a transacted push on a broker that lacks the feature.
fn validate_features(config: &ReceiveConfig, scope: &TenantScope<'_>) -> Result<(), ResourceError> {
    let capabilities = get_dialect(scope.spec).get_capabilities();
    let broker_type = scope.spec.broker_type;
    if config.selector.is_some() && !capabilities.has(Feature::Selectors) {
        let advice = "remove it, or subscribe to a topic";
        return Err(ResourceError::unsupported(
            "a consumer's selector",
            broker_type,
            advice,
        ));
    }
    if is_transacted(config) && !capabilities.has(Feature::Transactions) {
        let advice = "the broker has no AMQP 1.0 transactions";
        return Err(ResourceError::unsupported("push.transacted", broker_type, advice));
    }
    Ok(())
}

/// Lists the features that a sidecar must implement to run `config`. An older sidecar rejects the entry otherwise.
fn list_required_features(config: &ReceiveConfig) -> Vec<String> {
    let push = config.push.as_ref();
    let features = [
        ("push", push.is_some()),
        (
            "push-json",
            push.is_some_and(|push| push.format == PushFormat::Json),
        ),
        ("push-headers", push.is_some_and(|push| !push.headers.is_empty())),
        ("unordered-retry", push.is_some() && !config.retry_ordered),
        ("lease", push.is_none() && config.lease_ms.is_some()),
        ("transacted-push", is_transacted(config)),
        ("bindings", !config.bindings.is_empty()),
        ("selector", config.selector.is_some()),
        ("no-local", config.no_local),
        (
            "dead-letter-forward",
            matches!(config.dead_letter, DeadLetter::Forward { .. }),
        ),
        ("dead-letter-annotate", config.dead_letter == DeadLetter::Annotate),
    ];
    features
        .into_iter()
        .filter(|(_, is_required)| *is_required)
        .map(|(name, _)| name.to_owned())
        .collect()
}

fn is_transacted(config: &ReceiveConfig) -> bool {
    config.push.as_ref().is_some_and(|push| push.transacted)
}

//! Resolves the entries of an Endpoint's `send` and `request`.

use queueside_config::{RequestConfig, SendConfig};

use super::ResolvedDestination;
use super::endpoint::Resolver;
use crate::dialects::get_dialect;
use crate::error::ResourceError;
use crate::key::{Kind, ObjectKey};
use crate::model::{Destination, EntryAccess, EntryId, EntryList, Permissions, Usage};
use crate::spec::{ReplyAddress, Request, Risk, Routing, Send, Verb};

impl Resolver<'_> {
    /// Resolves `spec.send[index]`.
    pub(super) fn resolve_send(&mut self, index: usize, entry: &Send) -> Result<(), ResourceError> {
        let name = entry.target().alias();
        let target = self.resolve_target(entry.target())?;
        let config = SendConfig {
            confirm: entry.confirm,
            is_expiry_lossy: self.is_expiry_lossy(&target),
            persistent: entry.persistent,
            ..self.register_sender(index, name, &target, Verb::Send)?
        };
        self.resolved.config.send.insert(name.to_owned(), config);
        Ok(())
    }

    /// Resolves `spec.request[index]`.
    pub(super) fn resolve_request(&mut self, index: usize, entry: &Request) -> Result<(), ResourceError> {
        let name = entry.target().alias();
        let target = self.resolve_target(entry.target())?;
        let config = RequestConfig {
            send: SendConfig {
                persistent: entry.persistent,
                ..self.register_sender(index, name, &target, Verb::Request)?
            },
            timeout_ms: entry.timeout.millis,
            name_reply_queue: entry.reply_address == ReplyAddress::Queue,
        };
        self.enable_reply_queues(&target.broker);
        self.resolved.config.request.insert(name.to_owned(), config);
        Ok(())
    }

    /// Returns true if a message can be lost by expiring in `target`, and its Broker does not accept that risk.
    fn is_expiry_lossy(&self, target: &ResolvedDestination) -> bool {
        let broker_spec = self.catalog.get_broker_spec(&target.broker);
        broker_spec
            .zip(self.find_named_dead_letter_queue(target))
            .is_some_and(|(spec, queue)| {
                get_dialect(spec).may_lose_expired_messages(&queue)
                    && !spec.allow_unsafe.contains(&Risk::OperatorPolicy)
            })
    }

    /// Authorizes `verb` on `target` and records the entry's permissions. Returns its config with default options.
    fn register_sender(
        &mut self,
        index: usize,
        name: &str,
        target: &ResolvedDestination,
        verb: Verb,
    ) -> Result<SendConfig, ResourceError> {
        let destination = &target.destination;
        let scope = self
            .catalog
            .authorize(self.key, &destination.key, &target.broker, verb)?;

        let dialect = get_dialect(scope.spec);
        let has_bindings = self.catalog.list_bound_topics(&destination.key).next().is_some();
        let ingress_target = dialect.build_ingress_target(destination).filter(|_| has_bindings);

        let mut permissions = Permissions::default();
        permissions.add_queue_address(destination);
        if ingress_target.is_some() {
            permissions.ingress_names.insert(destination.name.clone());
        }
        match destination.routing {
            Some(_) => permissions.send_topics.insert(destination.name.clone()),
            None => permissions.send_queues.insert(destination.name.clone()),
        };
        let (list, usage) = if verb == Verb::Request {
            permissions.requests.insert(destination.name.clone());
            (EntryList::Request, Usage::Request)
        } else {
            (EntryList::Send, Usage::Send)
        };
        self.get_or_create_access(&target.broker).add_entry(EntryAccess {
            id: EntryId {
                list,
                name: name.to_owned(),
            },
            index,
            destination: destination.clone(),
            usage,
            permissions,
            subscription: None,
            dead_letter: None,
            settings_error: target.settings_error.clone(),
        });

        let mut destination_config = self.register_destination(target, &scope)?;
        destination_config.terminus = ingress_target.unwrap_or_else(|| dialect.build_target(destination));
        let subject_in_address = dialect.has_subject_in_address() && self.needs_routable_subject(destination);
        if subject_in_address {
            destination_config
                .required_features
                .push("subject-in-address".to_owned());
        }
        Ok(SendConfig {
            destination: destination_config,
            subject_in_address,
            ..SendConfig::default()
        })
    }

    /// Returns true if the broker must see the subject of a message to `destination`. A topic that does not route
    /// by the subject itself still passes it on, to its consumers and to the topics that bind it.
    fn needs_routable_subject(&self, destination: &Destination) -> bool {
        match destination.routing {
            None => false,
            Some(Routing::Properties) => {
                let mut referrers = self.catalog.list_referrers(&destination.key);
                referrers.any(|referrer| referrer.kind == Kind::Topic)
            }
            Some(Routing::Subject | Routing::Direct | Routing::Fanout) => true,
        }
    }

    /// Configures the reply queues on which the sidecar receives replies from `broker`.
    fn enable_reply_queues(&mut self, broker: &ObjectKey) {
        let endpoint_id = self.get_or_create_access(broker).id.clone();
        if let Some(spec) = self.catalog.get_broker_spec(broker)
            && let Some(broker_config) = self.resolved.get_broker_config_mut(broker)
        {
            broker_config.reply_queues = Some(get_dialect(spec).build_reply_queue_config(&endpoint_id));
        }
    }
}

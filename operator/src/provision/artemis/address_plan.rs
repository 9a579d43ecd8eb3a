//! The configuration that one address is to have: what its spec sets, and the overrides of unsafe values.
//!
//! Everything here looks at one address alone. `safety` follows dead letters to other addresses, and refuses
//! what is still unsafe after these overrides.

use queueside_crds::dialects::artemis::address_settings::{Severity, list_guards};
use queueside_crds::dialects::artemis::{format_ingress_address, format_per_pod_address, queue_attributes};
use queueside_crds::model::{BROKER_DELIVERY_LIMIT, DeadLetters, Destination};
use queueside_crds::spec::WhenFull;
use serde_json::{Value, json};

use super::observed::{ANYCAST, MULTICAST, ObservedState, Queue, UNLIMITED, split_qualified_name};
use super::placement::Placement;
use super::roles::{ADOPTED_MARKER, LIFECYCLE_MARKER, Markers, QUEUE_MARKERS, SOLE_QUEUE_MARKER};
use super::settings::{self, AddressSettings, EXPIRY_SETTINGS, REJECT_ALL_THRESHOLD, SAMPLE_REPLY_ADDRESS};

/// Who created an address, which decides how much of its configuration the operator may override.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The operator, which overrides every unsafe value.
    Created,
    /// Someone else. The operator sets only what the spec asks for, and what clients cannot observe.
    Adopted,
}

/// The planned configuration of one address.
#[derive(Clone, Debug)]
pub struct AddressPlan {
    /// The address.
    pub name: String,
    /// [`ANYCAST`] or [`MULTICAST`].
    pub routing_type: &'static str,
    /// Who created it.
    pub origin: Origin,
    /// The settings that the operator sets.
    pub desired_settings: AddressSettings,
    /// The settings that will be in effect: `desired_settings`, over those that it has without the operator.
    pub effective_settings: AddressSettings,
    /// What the operator records about it, apart from the names of `desired_settings`.
    pub flags: Markers,
    /// Whether it also serves queues that the plan's destination does not own, and so keeps its settings.
    pub is_shared: bool,
    /// Whether the operator has pointed its dead-letter and expiry addresses at the destination's queue.
    pub has_managed_dead_lettering: bool,
    /// Whether the spec has a `messageTTL`.
    pub has_requested_ttl: bool,
    /// The queue of a Queue resource, or of a default dead-letter queue.
    pub queue: Option<Queue>,
    /// What the operator records about `queue`.
    pub queue_flags: Markers,
    /// The qualified name of `queue`, if its spec has an `address`. That match then has its roles and its flags.
    pub queue_match: Option<String>,
}

impl AddressPlan {
    /// Plans the address of a Queue or Topic.
    pub fn for_destination(
        observed: &ObservedState,
        destination: &Destination,
        placement: &Placement,
    ) -> Self {
        let name = destination.get_address();
        let markers = observed.get_markers(name);
        let mut plan = if placement.is_shared {
            Self::for_shared_address(observed, name, placement.routing_type, &markers)
        } else {
            Self::for_exclusive_address(observed, destination, placement, &markers)
        };
        plan.has_requested_ttl = destination.settings.message_ttl.is_some();
        plan.override_unsafe_settings(observed, &markers);
        if destination.address.is_some() && !plan.is_shared && !plan.desired_settings.is_empty() {
            plan.flags.insert(SOLE_QUEUE_MARKER.to_owned());
        }
        if destination.routing.is_none() {
            plan.plan_queue(observed, destination);
        }
        plan
    }

    fn for_exclusive_address(
        observed: &ObservedState,
        destination: &Destination,
        placement: &Placement,
        markers: &Markers,
    ) -> Self {
        let name = destination.get_address();
        let has_managed_lifecycle = markers.contains(LIFECYCLE_MARKER);
        let is_created = !observed.addresses.contains_key(name)
            || (has_managed_lifecycle && !markers.contains(ADOPTED_MARKER));
        let origin = if is_created {
            Origin::Created
        } else {
            Origin::Adopted
        };
        let mut plan = Self::new(observed, name, placement.routing_type, origin, markers);
        let keeps_own_route = origin == Origin::Adopted
            && !markers.contains("deadLetterAddress")
            && matches!(&destination.dead_letters, DeadLetters::Shared(queue) if plan.dead_letters_to(observed, queue));
        let dead_letter_address = placement.dead_letter_address.as_deref();
        plan.has_managed_dead_lettering = dead_letter_address.is_some() && !keeps_own_route;
        // An address that is adopted with its own dead-lettering keeps its lifecycle too.
        if is_created || has_managed_lifecycle || plan.has_managed_dead_lettering {
            plan.set_all(settings::build_managed_lifecycle_settings());
            if origin == Origin::Adopted {
                plan.flags.insert(ADOPTED_MARKER.to_owned());
            }
        }
        plan.apply_spec(destination);
        if let Some(address) = dead_letter_address {
            if plan.has_managed_dead_lettering {
                plan.manage_dead_lettering(address);
            } else if plan.desired_settings.contains_key("maxExpiryDelay") {
                plan.set("expiryAddress", address);
            }
        }
        plan
    }

    /// Keeps what the address's own Queue or Topic has set, and undoes what a queue has set while it was alone.
    fn for_shared_address(
        observed: &ObservedState,
        name: &str,
        routing_type: &'static str,
        markers: &Markers,
    ) -> Self {
        let mut plan = Self::new(observed, name, routing_type, Origin::Adopted, markers);
        plan.is_shared = true;
        if markers.contains(SOLE_QUEUE_MARKER) {
            return plan;
        }
        for marker in markers {
            if let Some(value) = observed.get_settings(name).get(marker) {
                plan.set(marker, value.clone());
            } else {
                plan.flags.insert(marker.clone());
            }
        }
        plan
    }

    /// Returns whether the address's own `deadLetterAddress` is that of the existing queue `name`.
    fn dead_letters_to(&self, observed: &ObservedState, name: &str) -> bool {
        let target = settings::get_address(&self.effective_settings, "deadLetterAddress");
        observed
            .queues
            .get(name)
            .zip(target.map(split_qualified_name))
            .is_some_and(|(queue, (address, queue_name))| {
                queue.address == address && queue_name.is_none_or(|queue_name| queue_name == name)
            })
    }

    /// Plans a destination's own dead-letter queue, which has no limit and no expiry.
    pub fn for_dead_letter_queue(observed: &ObservedState, name: &str) -> Self {
        let markers = observed.get_markers(name);
        let mut plan = Self::new(observed, name, ANYCAST, Origin::Created, &markers);
        plan.set_all(settings::build_managed_lifecycle_settings());
        plan.set("addressFullMessagePolicy", "PAGE");
        plan.set("maxDeliveryAttempts", UNLIMITED);
        plan.set("noExpiry", true);
        plan.replace_inherited("redeliveryDelay", 0);
        plan.replace_inherited("pageLimitBytes", UNLIMITED);
        plan.replace_inherited("pageLimitMessages", UNLIMITED);
        plan.override_unsafe_settings(observed, &markers);
        let existing_queue = observed.queues.get(name).cloned();
        let mut queue = existing_queue.unwrap_or_else(|| Queue::new(name, name, ANYCAST));
        queue.reset_lossy_attributes();
        plan.queue = Some(queue);
        plan
    }

    /// Plans the address on which PerPod subscribers receive a copy of `topic`, under the topic's limits.
    pub fn for_per_pod_subscribers(
        observed: &ObservedState,
        topic: &Destination,
        dead_letter_address: Option<&str>,
    ) -> Self {
        let name = format_per_pod_address(&topic.name);
        let markers = observed.get_markers(&name);
        let mut plan = Self::new(observed, &name, MULTICAST, Origin::Created, &markers);
        plan.set_all(settings::build_managed_lifecycle_settings());
        plan.apply_spec(topic);
        if let Some(address) = dead_letter_address {
            plan.manage_dead_lettering(address);
        }
        // The topic has already dropped duplicates, and a copy that has no subscriber is not a dead letter.
        plan.set("idCacheSize", 0);
        plan.set("sendToDLAOnNoRoute", false);
        plan.override_unsafe_settings(observed, &markers);
        plan
    }

    /// Plans the address that detects duplicates for the queue or topic `target`, to which a divert copies its messages.
    pub fn for_ingress(observed: &ObservedState, target: &str) -> Self {
        let name = format_ingress_address(target);
        let markers = observed.get_markers(&name);
        let mut plan = Self::new(observed, &name, MULTICAST, Origin::Created, &markers);
        plan.set_all(settings::build_managed_lifecycle_settings());
        plan.disable_expiry();
        plan.override_unsafe_settings(observed, &markers);
        // Before 2.44, an address without a queue refuses a message that is marked as being for a JMS queue.
        let existing_queue = observed.queues.get(&name).cloned();
        plan.queue = Some(Queue {
            filter: "1 = 0".to_owned(),
            ..existing_queue.unwrap_or_else(|| Queue::new(&name, &name, MULTICAST))
        });
        plan
    }

    /// Plans the settings of all reply addresses.
    ///
    /// A requester creates an address for each reply queue by subscribing to it, and closing the link deletes
    /// both. A lost connection leaves an empty address, which the broker's next scan deletes.
    pub fn for_replies(observed: &ObservedState) -> Self {
        // A wildcard match has no markers, so any of its own settings may be the operator's.
        let markers = observed
            .get_settings(SAMPLE_REPLY_ADDRESS)
            .keys()
            .cloned()
            .collect();
        let mut plan = Self::new(
            observed,
            SAMPLE_REPLY_ADDRESS,
            MULTICAST,
            Origin::Created,
            &markers,
        );
        plan.set_all(settings::from_json(json!({
            "autoCreateAddresses": true,
            "autoCreateQueues": false,
            "autoDeleteAddresses": true,
            "autoDeleteAddressesDelay": 0,
            "autoDeleteAddressesSkipUsageCheck": true,
            "defaultAddressRoutingType": MULTICAST,
            "sendToDLAOnNoRoute": false,
        })));
        plan.disable_auto_created_resources();
        plan.disable_expiry();
        plan.override_unsafe_settings(observed, &markers);
        plan
    }

    /// Describes an address or a qualified queue that the operator is not planning, as it is.
    pub fn from_observed(observed: &ObservedState, qualified_name: &str) -> Self {
        let (name, queue_name) = split_qualified_name(qualified_name);
        let mut plan = Self::new(observed, name, ANYCAST, Origin::Adopted, &Markers::new());
        plan.queue_flags = observed.get_markers(qualified_name);
        plan.has_requested_ttl = observed.get_markers(name).contains("maxExpiryDelay");
        plan.queue_match = queue_name.map(|_| qualified_name.to_owned());
        plan.queue = observed
            .queues
            .get(queue_name.unwrap_or(name))
            .filter(|queue| queue.address == name)
            .cloned();
        plan
    }

    /// Starts from what the address would have without the settings in `markers`.
    fn new(
        observed: &ObservedState,
        name: &str,
        routing_type: &'static str,
        origin: Origin,
        markers: &Markers,
    ) -> Self {
        let mut effective_settings = observed.get_settings(name).clone();
        let inherited_settings = observed.get_inherited_settings(name);
        for marker in markers {
            match inherited_settings.get(marker) {
                Some(value) => effective_settings.insert(marker.clone(), value.clone()),
                None => effective_settings.remove(marker),
            };
        }
        effective_settings
            .entry("idCacheSize")
            .or_insert(observed.broker.id_cache_size.into());
        Self {
            name: name.to_owned(),
            routing_type,
            origin,
            desired_settings: AddressSettings::new(),
            effective_settings,
            flags: Markers::new(),
            is_shared: false,
            has_managed_dead_lettering: false,
            has_requested_ttl: false,
            queue: None,
            queue_flags: Markers::new(),
            queue_match: None,
        }
    }

    /// Returns all that the operator records about the address.
    pub fn get_markers(&self) -> Markers {
        let mut markers: Markers = self.desired_settings.keys().chain(&self.flags).cloned().collect();
        if self.queue_match.is_none() {
            markers.retain(|marker| !QUEUE_MARKERS.contains(&marker.as_str()));
            markers.extend(self.queue_flags.clone());
        }
        markers
    }

    /// Sets the setting `name`.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        let value = value.into();
        self.effective_settings.insert(name.to_owned(), value.clone());
        self.desired_settings.insert(name.to_owned(), value);
    }

    /// Stops the address from giving messages an expiry time.
    pub fn disable_expiry(&mut self) {
        for name in EXPIRY_SETTINGS {
            self.replace_inherited(name, UNLIMITED);
        }
    }

    /// Makes the address reject every AMQP send. Consumers and expiry are not affected.
    pub fn reject_sends(&mut self) {
        self.set("addressFullMessagePolicy", "BLOCK");
        self.set("maxSizeBytesRejectThreshold", REJECT_ALL_THRESHOLD);
    }

    /// Makes the address fail every send, also one from a divert, until it is empty.
    pub fn fail_sends(&mut self) {
        self.set("addressFullMessagePolicy", "FAIL");
        self.set("maxSizeMessages", 1);
    }

    fn set_all(&mut self, settings: impl IntoIterator<Item = (String, Value)>) {
        for (name, value) in settings {
            self.set(&name, value);
        }
    }

    /// Sets the setting `name` to its default, `value`, if the address would otherwise have another.
    fn replace_inherited(&mut self, name: &str, value: impl Into<Value>) {
        let value = value.into();
        if self
            .effective_settings
            .get(name)
            .is_some_and(|current| *current != value)
        {
            self.set(name, value);
        }
    }

    /// Each auto-created queue would hold a second copy of the dead letters.
    fn disable_auto_created_resources(&mut self) {
        self.replace_inherited("autoCreateDeadLetterResources", false);
        self.replace_inherited("autoCreateExpiryResources", false);
    }

    fn manage_dead_lettering(&mut self, address: &str) {
        self.set("deadLetterAddress", address);
        self.set("expiryAddress", address);
        self.set("maxDeliveryAttempts", BROKER_DELIVERY_LIMIT);
        self.set("redeliveryDelay", 0);
        self.disable_auto_created_resources();
    }

    /// Sets the limits, the TTL and the native address settings of `destination`.
    pub fn apply_spec(&mut self, destination: &Destination) {
        let spec = &destination.settings;
        let native = spec.native.clone().into_iter();
        self.set_all(native.filter(|(name, _)| !queue_attributes::is_queue_attribute(name)));
        if let Some(max_messages) = spec.max_messages.filter(|_| spec.when_full == WhenFull::Reject) {
            self.set("maxSizeMessages", max_messages);
            self.set("addressFullMessagePolicy", "FAIL");
        }
        if let Some(max_bytes) = spec.max_bytes {
            self.set("maxSizeBytes", max_bytes.bytes);
            self.set("addressFullMessagePolicy", "FAIL");
        }
        if let Some(ttl) = spec.message_ttl {
            self.apply_ttl(ttl.millis);
        }
    }

    fn apply_ttl(&mut self, ttl_millis: u64) {
        self.replace_inherited("noExpiry", false);
        let own_ttl_millis = settings::find_imposed_expiry(&self.effective_settings)
            .and_then(|name| settings::get_positive(&self.effective_settings, name));
        if self.origin == Origin::Adopted && own_ttl_millis == Some(ttl_millis) {
            return;
        }
        // `expiryDelay` applies in place of the cap, and not to messages with an expiry time of their own.
        self.disable_expiry();
        self.set("maxExpiryDelay", ttl_millis);
    }

    fn override_unsafe_settings(&mut self, observed: &ObservedState, markers: &Markers) {
        let current_settings = observed.get_settings(&self.name);
        let had_limit = markers.contains("maxSizeMessages") || markers.contains("maxSizeBytes");
        for (name, guard) in list_guards() {
            let may_override = self.origin == Origin::Created || guard.severity == Severity::Deleting;
            if !may_override || self.desired_settings.contains_key(name) {
                continue;
            }
            let safe_value = guard.get_safe_value();
            let current_value = current_settings.get(name);
            let is_unsafe = [self.effective_settings.get(name), current_value]
                .into_iter()
                .flatten()
                .any(|value| guard.is_unsafe(value));
            // An override stays, because the value that it replaced may have been the address's own.
            let was_overridden = markers.contains(name)
                && current_value == Some(&safe_value)
                && !(had_limit && name == "addressFullMessagePolicy");
            if is_unsafe || was_overridden {
                self.set(name, safe_value);
            }
        }
    }
}

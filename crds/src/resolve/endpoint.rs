//! Resolves an Endpoint to its sidecar config, and to its permissions and subscriptions on each broker.
//!
//! Entries are resolved independently. An entry with an error is omitted from the config and gets no permissions,
//! and the others keep working. There is one exception: an entry that fails only because its credentials are
//! unavailable keeps its permissions, because running pods may still use it.

use std::collections::{BTreeMap, BTreeSet};

use queueside_config::{BrokerConfig, CONFIG_VERSION, Credentials, DestinationKind, SidecarConfig};

use super::broker::TenantScope;
use super::{ResolvedDestination, UserProvisioning, build_not_found_error};
use crate::catalog::Catalog;
use crate::dialects::get_dialect;
use crate::error::{Reason, ResourceError};
use crate::key::ObjectKey;
use crate::model::{EndpointAccess, EntryList};
use crate::names::EndpointId;
use crate::spec::{DUPLICATE_NAME_MESSAGE, EndpointSpec, Target, Verb};

/// The result of resolving an Endpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct ResolvedEndpoint {
    /// The sidecar config, without the credentials of managed users: see [`Self::set_credentials`].
    pub config: SidecarConfig,
    /// The entries, permissions and subscriptions on each Broker.
    pub access: BTreeMap<ObjectKey, EndpointAccess>,
    /// The Queues and Topics in the config.
    pub destinations: BTreeSet<ObjectKey>,
    /// The errors of individual entries, in the order of the spec.
    pub errors: Vec<ResourceError>,
    /// Whether an entry is omitted because a Secret is missing or invalid. Such an entry keeps its permissions.
    pub lacks_secret: bool,
    /// Each Broker's key in `config.brokers`.
    broker_labels: BTreeMap<ObjectKey, String>,
}

impl ResolvedEndpoint {
    /// Sets the credentials with which the sidecar connects to `broker`. Does nothing if no entry uses it.
    pub fn set_credentials(&mut self, broker: &ObjectKey, credentials: Credentials) {
        if let Some(broker_config) = self.get_broker_config_mut(broker) {
            broker_config.login = Some(credentials);
        }
    }

    pub(super) fn get_broker_config_mut(&mut self, broker: &ObjectKey) -> Option<&mut BrokerConfig> {
        let label = self.broker_labels.get(broker)?;
        self.config.brokers.get_mut(label)
    }
}

impl Catalog {
    /// Resolves the Endpoint `key`.
    ///
    /// # Errors
    /// `NotFound` if the Endpoint does not exist. An entry's error is returned in
    /// [`ResolvedEndpoint::errors`] instead.
    pub fn resolve_endpoint(
        &self,
        key: &ObjectKey,
        provisioning: UserProvisioning<'_>,
    ) -> Result<ResolvedEndpoint, ResourceError> {
        let spec = self
            .get_endpoint_spec(key)
            .ok_or_else(|| build_not_found_error(key))?;
        let mut resolver = Resolver::new(self, key, spec, provisioning);
        for (index, entry) in spec.send.iter().enumerate() {
            resolver.resolve_entry(EntryList::Send, index, entry.target(), |resolver| {
                resolver.resolve_send(index, entry)
            });
        }
        for (index, entry) in spec.request.iter().enumerate() {
            resolver.resolve_entry(EntryList::Request, index, entry.target(), |resolver| {
                resolver.resolve_request(index, entry)
            });
        }
        // `reply.queues` refers to resolved entries of `send`, so `receive` comes last.
        for (index, entry) in spec.receive.iter().enumerate() {
            resolver.resolve_entry(EntryList::Receive, index, entry.target(), |resolver| {
                resolver.resolve_receive(index, entry)
            });
        }
        Ok(resolver.resolved)
    }

    /// Checks that `referrer` may apply `verb` to the Queue or Topic `target`, and that its namespace may use
    /// `broker`. Returns the tenant rules of that namespace.
    pub(super) fn authorize(
        &self,
        referrer: &ObjectKey,
        target: &ObjectKey,
        broker: &ObjectKey,
        verb: Verb,
    ) -> Result<TenantScope<'_>, ResourceError> {
        let namespace = &referrer.namespace;
        if !self.is_granted(referrer, target, verb) {
            let message = format!(
                "{target} does not grant the verb {verb} to namespace {namespace}: add it to that resource's spec.allow"
            );
            return Err(ResourceError::new(Reason::NotPermitted, message));
        }
        self.resolve_tenant_scope(broker, namespace)
    }

    /// Returns true if `target` is in the namespace of `referrer`, or grants `verb` to that namespace.
    pub(super) fn is_granted(&self, referrer: &ObjectKey, target: &ObjectKey, verb: Verb) -> bool {
        target.namespace == referrer.namespace
            || self
                .get_destination_spec(target)
                .is_some_and(|spec| spec.is_allowed(&referrer.namespace, verb))
    }

    /// Labels each Broker of the Endpoint with its name, or with `namespace_name` if two have the same name.
    fn build_broker_labels(&self, key: &ObjectKey, spec: &EndpointSpec) -> BTreeMap<ObjectKey, String> {
        let brokers: BTreeSet<ObjectKey> = spec
            .list_targets()
            .filter_map(|target| self.get_destination_broker(&target.resolve_key(key)))
            .collect();
        let mut labels = BTreeMap::new();
        for broker in &brokers {
            let same_name_count = brokers
                .iter()
                .filter(|candidate| candidate.name == broker.name)
                .count();
            let label = match same_name_count {
                1 => broker.name.to_string(),
                _ => format!("{}_{}", broker.namespace, broker.name),
            };
            labels.insert(broker.clone(), label);
        }
        labels
    }
}

/// The state of one call of [`Catalog::resolve_endpoint`].
pub(super) struct Resolver<'a> {
    pub catalog: &'a Catalog,
    /// The Endpoint resource.
    pub key: &'a ObjectKey,
    pub spec: &'a EndpointSpec,
    pub provisioning: UserProvisioning<'a>,
    /// The result so far.
    pub resolved: ResolvedEndpoint,
    /// The list and name of each entry so far, to detect duplicates.
    entry_names: BTreeSet<(EntryList, &'a str)>,
}

impl<'a> Resolver<'a> {
    fn new(
        catalog: &'a Catalog,
        key: &'a ObjectKey,
        spec: &'a EndpointSpec,
        provisioning: UserProvisioning<'a>,
    ) -> Self {
        let resolved = ResolvedEndpoint {
            config: SidecarConfig {
                version: CONFIG_VERSION,
                endpoint: key.to_namespaced_name(),
                pool: spec.pool.to_config(),
                ..SidecarConfig::default()
            },
            access: BTreeMap::new(),
            destinations: BTreeSet::new(),
            errors: Vec::new(),
            lacks_secret: false,
            broker_labels: catalog.build_broker_labels(key, spec),
        };
        Self {
            catalog,
            key,
            spec,
            provisioning,
            resolved,
            entry_names: BTreeSet::new(),
        }
    }

    /// Runs `resolve` unless an earlier entry of `list` has the same name. Records an error with the entry's
    /// field path.
    fn resolve_entry(
        &mut self,
        list: EntryList,
        index: usize,
        target: Target<'a>,
        resolve: impl FnOnce(&mut Self) -> Result<(), ResourceError>,
    ) {
        let is_unique = self.entry_names.insert((list, target.alias()));
        let result = if is_unique {
            resolve(self)
        } else {
            Err(ResourceError::new(
                Reason::Invalid,
                format!("the list {DUPLICATE_NAME_MESSAGE}"),
            ))
        };
        if let Err(error) = result {
            self.resolved
                .errors
                .push(error.with_context(list.format_field_path(index)));
        }
    }

    /// Resolves the Queue or Topic that an entry names. An error names that resource.
    pub(super) fn resolve_target(&self, target: Target<'_>) -> Result<ResolvedDestination, ResourceError> {
        self.catalog.resolve_reference(&target.resolve_key(self.key))
    }

    /// Returns true if the operator creates the Endpoint's user on the broker of `scope`.
    pub(super) fn has_managed_user(&self, scope: &TenantScope<'_>) -> bool {
        self.catalog
            .get_managing_installation(self.key, scope, self.provisioning)
            .is_some()
    }

    /// Returns the Endpoint's access on `broker`, which starts empty.
    pub(super) fn get_or_create_access(&mut self, broker: &ObjectKey) -> &mut EndpointAccess {
        self.resolved.access.entry(broker.clone()).or_insert_with(|| {
            let scope = self
                .catalog
                .resolve_tenant_scope(broker, &self.key.namespace)
                .ok();
            let installation = scope.and_then(|scope| {
                self.catalog
                    .get_managing_installation(self.key, &scope, self.provisioning)
            });
            EndpointAccess {
                is_tenant: broker.namespace != self.key.namespace,
                ..EndpointAccess::new(EndpointId::new(installation, self.key))
            }
        })
    }

    /// Adds `target`'s broker to the config. Returns the destination's config, for which the caller sets the
    /// terminus and the required features.
    pub(super) fn register_destination(
        &mut self,
        target: &ResolvedDestination,
        scope: &TenantScope<'a>,
    ) -> Result<queueside_config::Destination, ResourceError> {
        let label = self
            .resolved
            .broker_labels
            .get(&target.broker)
            .cloned()
            .unwrap_or_default();
        if !self.resolved.config.brokers.contains_key(&label) {
            self.register_broker(&label, scope)?;
        }
        self.resolved.destinations.insert(target.destination.key.clone());
        let kind = match target.destination.routing {
            Some(_) => DestinationKind::Topic,
            None => DestinationKind::Queue,
        };
        Ok(queueside_config::Destination {
            broker: label,
            terminus: queueside_config::Terminus::default(),
            kind,
            public_address: get_dialect(scope.spec).format_reply_address(&target.destination),
            required_features: Vec::new(),
        })
    }

    fn register_broker(&mut self, label: &str, scope: &TenantScope<'a>) -> Result<(), ResourceError> {
        let Self { catalog, key, .. } = *self;
        let has_managed_user = self.has_managed_user(scope);
        let access = self.get_or_create_access(&scope.broker);
        access.has_managed_user = has_managed_user;
        match catalog.build_broker_config(key, scope, access) {
            Ok(broker_config) => {
                self.resolved
                    .config
                    .brokers
                    .insert(label.to_owned(), broker_config);
                Ok(())
            }
            Err(error) => {
                // Every other reason comes from a missing or invalid Secret.
                self.resolved.lacks_secret |= error.reason != Reason::NotPermitted;
                Err(error)
            }
        }
    }
}

//! Resolves where an entry of `receive` may send replies, and which Endpoints it may reply to.

use queueside_config::ReplyRule;

use super::ResolvedDestination;
use super::broker::TenantScope;
use super::endpoint::Resolver;
use crate::dialects::get_dialect;
use crate::error::{Reason, ResourceError};
use crate::names::EndpointId;
use crate::spec::{Receive, ReplyTo, Verb};

impl Resolver<'_> {
    /// Builds the rules against which the sidecar matches the reply-to address of a message from `target`.
    pub(super) fn build_reply_rules(
        &self,
        entry: &Receive,
        target: &ResolvedDestination,
        scope: &TenantScope<'_>,
    ) -> Result<Vec<ReplyRule>, ResourceError> {
        let dialect = get_dialect(scope.spec);
        let reply_scope = entry.get_reply_scope();
        let may_reply_anywhere = scope.tenant.is_none_or(|tenant| tenant.reply_anywhere);
        if reply_scope >= dialect.get_min_scope_with_global_send() && !may_reply_anywhere {
            let message = format!(
                "reply.to: {reply_scope:?} permits sending to every queue on {}: set replyAnywhere for this tenant on the Broker",
                target.broker
            );
            return Err(ResourceError::new(Reason::NotPermitted, message));
        }

        let mut rules = self.build_reply_queue_rules(entry, target, scope)?;
        if reply_scope >= ReplyTo::Endpoints {
            rules.extend(dialect.list_endpoint_reply_rules());
        }
        if reply_scope >= ReplyTo::Temporary {
            rules.extend(dialect.list_temporary_reply_rules());
        }
        if reply_scope == ReplyTo::Anywhere {
            rules.push(ReplyRule::Any);
        }
        Ok(rules)
    }

    /// Lists the Endpoints that have `target` under `request` and are authorized to use it.
    pub(super) fn list_requesters(&self, target: &ResolvedDestination) -> Vec<EndpointId> {
        let target_key = &target.destination.key;
        let mut requesters = Vec::new();
        for referrer in self.catalog.list_referrers(target_key) {
            let Some(spec) = self.catalog.get_endpoint_spec(referrer) else {
                continue;
            };
            let is_requester = spec
                .request
                .iter()
                .any(|entry| entry.target().resolve_key(referrer) == *target_key);
            if is_requester
                && let Ok(scope) = self
                    .catalog
                    .authorize(referrer, target_key, &target.broker, Verb::Request)
            {
                let installation =
                    self.catalog
                        .get_managing_installation(referrer, &scope, self.provisioning);
                requesters.push(EndpointId::new(installation, referrer));
            }
        }
        requesters
    }

    /// Builds one rule for each address of each queue in `reply.queues`.
    fn build_reply_queue_rules(
        &self,
        entry: &Receive,
        target: &ResolvedDestination,
        scope: &TenantScope<'_>,
    ) -> Result<Vec<ReplyRule>, ResourceError> {
        let dialect = get_dialect(scope.spec);
        let mut rules = Vec::new();
        for send_entry in &self.spec.send {
            let name = send_entry.target().alias();
            let is_listed = entry.reply.queues.iter().any(|listed_name| listed_name == name);
            // An entry of `send` that is not in the config has already reported its own error.
            if !is_listed || !self.resolved.config.send.contains_key(name) {
                continue;
            }
            let queue = self.resolve_target(send_entry.target())?;
            if queue.broker != target.broker {
                let message = format!(
                    "reply.queues: {} is on another Broker than {}",
                    queue.destination.key, target.broker
                );
                return Err(ResourceError::new(Reason::Invalid, message));
            }
            let send_to = dialect.build_target(&queue.destination).address;
            for address in dialect.list_reply_to_aliases(&queue.destination) {
                rules.push(ReplyRule::Exact {
                    address,
                    send_to: send_to.clone(),
                });
            }
        }
        Ok(rules)
    }
}

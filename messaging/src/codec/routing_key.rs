//! Derives the subject of a message that has none from the routing key with which it was published.
//!
//! Dead-lettering replaces a message's exchange and routing key, so the oldest death record has priority. A key is
//! not a subject if it only addresses a queue, or if the exchange ignores it.

use queueside_amqp::types::ValueRef;
use queueside_config::{Capabilities, ReceiveConfig};

/// The annotations with which a broker that has exchanges records a message's route. Collecting them does not
/// allocate.
#[derive(Default)]
pub struct RouteFields<'a> {
    /// `x-exchange`.
    pub exchange: Option<ValueRef<'a>>,
    /// `x-routing-key`.
    pub routing_key: Option<ValueRef<'a>>,
    /// `x-opt-deaths`: an array of maps, most recent first.
    pub deaths: Option<ValueRef<'a>>,
}

impl<'a> RouteFields<'a> {
    /// Returns the subject of a message that was received from `source`.
    pub fn resolve_subject(&self, capabilities: &Capabilities, source: &ReceiveConfig) -> Option<String> {
        let internal_prefix = capabilities.internal_exchange_prefix.as_deref()?;
        let (exchange, routing_key) = match self.deaths {
            Some(deaths) => decode_original_route(deaths)?,
            None => (self.exchange?, self.routing_key?),
        };
        let exchange = exchange.as_str()?;
        let is_ignored = exchange.is_empty()
            || exchange.starts_with(internal_prefix)
            || source.keyless_exchanges.contains(exchange);
        if is_ignored || routing_key.content.is_empty() {
            return None;
        }
        Some(routing_key.to_lossy_str()?.into_owned())
    }
}

/// Returns the exchange and the routing key of the oldest death. Further keys are from the `CC` header.
fn decode_original_route(deaths: ValueRef<'_>) -> Option<(ValueRef<'_>, ValueRef<'_>)> {
    let first_death = deaths.elements().ok()?.last()?.ok()?;
    let routing_key = first_death.get("routing-keys")?.elements().ok()?.next()?.ok()?;
    Some((first_death.get("exchange")?, routing_key))
}

//! Describes a virtual host as specs whose plans are empty, and names every object that no spec can describe.
//!
//! Applied to an empty virtual host, the specs route and dead-letter messages as the described objects do. Only
//! queueside's own objects, and built-in exchanges that nothing uses, are in neither list.

mod bindings;
mod exchanges;
mod queues;
mod unmanaged;

use queueside_crds::dialects::rabbitmq::DYNAMIC_QUEUE_PREFIX;
use queueside_crds::error::ResourceError;
use queueside_crds::names::RESERVED_PREFIX;

use super::client::RabbitMqClient;
use super::listing;
use super::observed::ObservedState;
use crate::provision::ImportListing;

/// Matches the queues that `observed` omits.
const GENERATED_QUEUES_PATTERN: &str = r"^amq\.";

/// Describes `observed`, and reads the objects that only `import` needs.
pub async fn list_importable(
    client: &RabbitMqClient,
    mut observed: ObservedState,
) -> Result<ImportListing, ResourceError> {
    if observed.missing_virtual_host.is_some() {
        return Err(client.create_missing_host_error("create it on the broker"));
    }
    for queue in listing::list_queues(client, GENERATED_QUEUES_PATTERN).await? {
        observed.queues.insert(queue.name.clone(), queue);
    }
    let mut listing = describe_topology(&observed);
    unmanaged::skip_parameters(client, &mut listing).await?;
    unmanaged::skip_permissions(client, &mut listing).await?;
    Ok(listing)
}

/// Describes the queues, exchanges, bindings and policies of `observed`.
pub fn describe_topology(observed: &ObservedState) -> ImportListing {
    let mut listing = ImportListing::default();
    queues::add_queues(observed, &mut listing);
    exchanges::add_exchanges(observed, &mut listing);
    bindings::add_bindings(observed, &mut listing);
    unmanaged::skip_policies(observed, &mut listing);
    listing
}

/// Whether queueside derives the queue or exchange `name` from another resource.
fn is_derived(name: &str) -> bool {
    let dynamic_suffix = name.strip_prefix(DYNAMIC_QUEUE_PREFIX);
    name.starts_with(RESERVED_PREFIX) || dynamic_suffix.is_some_and(|suffix| suffix.starts_with("qs-"))
}

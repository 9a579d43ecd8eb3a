//! The rules for adopting a broker's topology that hold on every broker, and the guide to it.

mod bindings;
mod dead_letter_queues;
mod existing_clients;
mod guide;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    guide::add(suite);
    bindings::add(suite);
    dead_letter_queues::add(suite);
    existing_clients::add(suite);
}

/// Receives every message in the queue `name`, and returns the bodies. A last message marks the end, so the result does
/// not depend on a timeout.
async fn drain_queue(context: &OperatorTestContext, name: &str) -> Result<Vec<String>> {
    const END_MARKER: &str = "end of queue";
    let client = context.broker.connect_client().await?;
    let address = context.broker.get_queue_address(name);
    client
        .send(&address, &ProtonMessage::from_text(END_MARKER))
        .await?;
    let receiver = client.attach_receiver(&address).await?;
    let mut bodies = Vec::new();
    loop {
        let body = receiver.receive().await?.body_text();
        if body == END_MARKER {
            receiver.close().await?;
            return Ok(bodies);
        }
        bodies.push(body);
    }
}

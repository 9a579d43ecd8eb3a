//! Binds a dynamic queue to exchanges, over the `/management` link pair of RabbitMQ's AMQP 1.0 interface.
//!
//! A link pair carries one request at a time, and is reused only after a successful response.

use std::collections::VecDeque;

use percent_encoding::percent_decode_str;
use queueside_amqp::types::Writer;
use queueside_amqp::{Error, ErrorKind, Receiver, Sender, Session, attach_link_pair};
use queueside_config::Binding;

use crate::codec;
use crate::ids::generate_random_id;
use crate::message::{SimpleValue, parse_property_json};

const MANAGEMENT_ADDRESS: &str = "/management";

/// Creates `bindings` for the dynamic queue of `receiver`. `cached_links` keeps the link pair for the next queue
/// on the same session.
pub async fn bind_dynamic_queue(
    receiver: &Receiver,
    bindings: &[Binding],
    cached_links: &mut Option<ManagementLinkPair>,
) -> Result<(), Error> {
    for binding in bindings {
        // The pair is out of the cache during the request, so an error or a cancellation discards it.
        let mut links = match cached_links.take() {
            Some(links) => links,
            None => ManagementLinkPair::attach(receiver.session()).await?,
        };
        links.create_binding(receiver.address(), binding).await?;
        *cached_links = Some(links);
    }
    Ok(())
}

/// The links for management requests and their responses.
pub struct ManagementLinkPair {
    requests: Sender,
    responses: Receiver,
}

impl ManagementLinkPair {
    async fn attach(session: &Session) -> Result<Self, Error> {
        let name = format!("management-{}", generate_random_id(12));
        let (requests, responses) = attach_link_pair(session, &name, MANAGEMENT_ADDRESS).await?;
        Ok(Self { requests, responses })
    }

    async fn create_binding(&mut self, queue_address: &str, binding: &Binding) -> Result<(), Error> {
        let body = encode_binding(queue_address, binding);
        let request = codec::encode_management_request(&generate_random_id(12), "POST", "/bindings", body);
        self.responses.add_credit(1);
        self.requests.send(&request).await?;

        let mut deliveries = VecDeque::new();
        self.responses.receive(&mut deliveries, false).await?;
        let response = deliveries
            .pop_front()
            .map(|delivery| codec::decode_management_response(delivery.payload))
            .unwrap_or_default()
            .message;
        // The subject is an HTTP status code.
        let kind = match response.subject.as_deref() {
            Some("200" | "201" | "204") => return Ok(()),
            Some("404") => ErrorKind::NotFound,
            Some("401" | "403") => ErrorKind::Unauthorized,
            _ => ErrorKind::Other,
        };
        let reason = String::from_utf8_lossy(&response.body);
        Err(Error::new(
            kind,
            format!("the broker refused a binding to {:?}: {reason}", binding.exchange),
        ))
    }
}

fn encode_binding(queue_address: &str, binding: &Binding) -> Writer {
    let encoded_queue_name = queue_address.strip_prefix("/queues/").unwrap_or(queue_address);
    let queue_name = percent_decode_str(encoded_queue_name).decode_utf8_lossy();
    let mut body = Writer::default();
    body.write_map(|map| {
        map.write_string("source").write_string(&binding.exchange);
        map.write_string("destination_queue").write_string(&queue_name);
        map.write_string("binding_key").write_string(&binding.key);
        map.write_string("arguments").write_map(|arguments| {
            for (name, value) in &binding.arguments {
                let value = parse_property_json(value).unwrap_or(SimpleValue::Null);
                arguments.write_string(name).write_value(&value);
            }
        });
    });
    body
}

//! Addresses a reply to the reply-to of a received request.
//!
//! The requester chooses the address, so it must match one of the Endpoint's `reply` rules. An error reply
//! goes only to a requester that marked that address as accepting one.

use std::borrow::Cow;
use std::sync::Arc;

use queueside_config::{DestinationKind, ReplyRule};
use tokio::time::Instant;

use super::source::Source;
use crate::broker::PreparedReply;
use crate::codec::MessageAddressing;
use crate::error::{Error, ErrorKind, ResponderResponse};
use crate::message::{Message, MessageId, ReceivedMessage, create_error_reply};
use crate::trace::{Operation, Span};
use crate::workarounds::verbatim_reply_to::convert_received_reply_to;

/// The fields of a request that its reply needs.
pub struct ReplyTarget {
    address: String,
    kind: Option<DestinationKind>,
    accepts_error: bool,
    correlation_id: Option<MessageId>,
    traceparent: Option<String>,
    tracestate: Option<String>,
}

impl ReplyTarget {
    /// Returns `None` if `request` has no reply-to. Call it before the address is replaced with a name.
    pub fn from_request(request: &ReceivedMessage) -> Option<Box<Self>> {
        let message = &request.message;
        let address = message.reply_to.as_ref().filter(|_| request.expects_reply())?;
        Some(Box::new(Self {
            address: address.clone(),
            kind: request.reply_kind,
            accepts_error: request.error_to.as_ref() == Some(address),
            correlation_id: message.correlation_id.as_ref().or(message.id.as_ref()).cloned(),
            traceparent: message.traceparent.clone(),
            tracestate: message.tracestate.clone(),
        }))
    }

    /// Makes a reply without a trace context continue the trace of `message`.
    pub fn set_trace_context(&mut self, message: &Message) {
        self.traceparent.clone_from(&message.traceparent);
        self.tracestate.clone_from(&message.tracestate);
    }

    /// Returns true if the requester can be told that its request was dead-lettered.
    pub fn accepts_error(&self, source: &Source) -> bool {
        self.accepts_error && self.resolve_rule(source).is_ok()
    }

    /// Tells the requester that its request was dead-lettered, if it accepts that. The reply is sent once, in the
    /// background: it must not delay the dead letter, and without it the requester still has its timeout.
    pub fn spawn_error_reply(
        &self,
        source: &Arc<Source>,
        reason: &str,
        response: Option<&ResponderResponse>,
    ) {
        if !self.accepts_error {
            return;
        }
        let started_at = Instant::now();
        let prepared = self.encode_reply(source, create_error_reply(reason, response));
        let tasks = &source.broker.shutdown.background_tasks;
        let source = source.clone();
        tasks.spawn(async move {
            let result = match prepared {
                Ok((reply, span)) => {
                    let result = source.broker.reply_sender.send_reply(&reply).await;
                    span.record_result(&result);
                    result
                }
                Err(error) => Err(error),
            };
            source.record_reply(started_at, &result);
        });
    }

    /// Returns the first of the Endpoint's rules that allows the reply, and the address in the broker's syntax.
    fn resolve_rule<'a>(&'a self, source: &'a Source) -> Result<(&'a ReplyRule, Cow<'a, str>), Error> {
        let reply_to = if source.broker.config.capabilities.may_pass_reply_to_verbatim {
            convert_received_reply_to(&self.address)
        } else {
            Cow::Borrowed(self.address.as_str())
        };
        let Some(rule) = source
            .config
            .reply
            .iter()
            .find(|rule| matches_rule(rule, &reply_to))
        else {
            let detail = format!(
                "the Endpoint's `reply` for {:?} does not allow a reply to {:?}",
                source.name, self.address
            );
            return Err(Error::new(ErrorKind::ReplyNotAllowed, detail));
        };
        Ok((rule, reply_to))
    }

    /// Validates and encodes `reply`, and starts the span of its send.
    pub fn prepare_reply(&self, source: &Source, reply: Message) -> Result<(PreparedReply, Span), Error> {
        if let Err(error) = source.broker.codec.validate(&reply) {
            // A reply that is not allowed is omitted, so it does not matter whether it is valid.
            self.resolve_rule(source)?;
            return Err(error);
        }
        self.encode_reply(source, reply)
    }

    fn encode_reply(&self, source: &Source, mut reply: Message) -> Result<(PreparedReply, Span), Error> {
        let (rule, reply_to) = self.resolve_rule(source)?;
        let broker = &source.broker;
        reply.id.get_or_insert_with(MessageId::generate);
        if self.correlation_id.is_some() {
            reply.correlation_id.clone_from(&self.correlation_id);
        }
        if reply.traceparent.is_none() {
            reply.traceparent.clone_from(&self.traceparent);
            reply.tracestate.clone_from(&self.tracestate);
        }
        let span = Span::start(
            Operation::Send,
            &broker.config.type_name,
            "(temporary)",
            &mut reply,
        );

        let address = match rule {
            ReplyRule::Exact { send_to, .. } => send_to.as_str(),
            _ => &reply_to,
        };
        // A queue that is deleted with its connection gains nothing from durable messages.
        let is_temporary = matches!(
            self.kind,
            Some(DestinationKind::TemporaryQueue | DestinationKind::TemporaryTopic)
        );
        let addressing = MessageAddressing {
            to: Some(address),
            kind: self.kind,
            durable: !is_temporary && matches!(rule, ReplyRule::Exact { .. } | ReplyRule::Any),
            reply_to: None,
        };
        let encoded = broker.codec.encode(&reply, addressing)?;
        Ok((
            PreparedReply {
                address: address.to_owned(),
                kind: self.kind,
                encoded,
            },
            span,
        ))
    }
}

fn matches_rule(rule: &ReplyRule, reply_to: &str) -> bool {
    match rule {
        ReplyRule::Exact { address, .. } => address == reply_to,
        // A comma starts a further destination, and `?` starts destination options. The prefix covers neither.
        ReplyRule::Prefix { prefix } => reply_to
            .strip_prefix(prefix)
            .is_some_and(|suffix| !suffix.contains([',', '?'])),
        ReplyRule::Uuid => uuid::Uuid::try_parse(reply_to).is_ok(),
        ReplyRule::Any => true,
    }
}

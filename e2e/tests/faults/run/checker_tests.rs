//! Tests each rule of the checker on a minimal history.

use anyhow::{Result, ensure};
use e2e::harness::secs;

use super::checker::{Violation, check_history};
use super::coverage::list_missing_events;
use super::failing_handler::{Behavior, HandlerCall, MAX_DELIVERIES};
use super::history::{
    DeliveryOutcome, History, RequestRecord, SendResult, Span, Workload, format_body, format_refusal,
    format_reply,
};
use super::mixed_messages::{Content, LARGE_BODY_BYTES};
use super::nemesis::Fault;

fn create_span(from: u64, to: u64) -> Span {
    Span {
        from: secs(from),
        to: secs(to),
    }
}

fn expect_violation(history: &History, violation: Option<Violation>) -> Result<()> {
    let check_result = check_history(history);
    ensure!(
        check_result.kinds().into_iter().eq(violation),
        "expected {violation:?}, got:\n{check_result}"
    );
    Ok(())
}

/// Returns a history with one message, whose copies are delivered at 10 s, 20 s and so on.
fn create_single_message_history(result: SendResult, outcomes: &[DeliveryOutcome]) -> History {
    let mut history = History::default();
    history.begin_sends(Workload::Batched, 0, secs(0), 1);
    history.sends[0].result = result;
    for (position, outcome) in (1..).zip(outcomes) {
        history.record_delivery(Workload::Batched, &format_body(0), secs(10 * position), *outcome);
    }
    history
}

pub async fn final_state_of_message_must_match_send_result() -> Result<()> {
    use DeliveryOutcome::*;
    let cases: [(SendResult, &[DeliveryOutcome], _); 12] = [
        (
            SendResult::Confirmed,
            &[Unsettled, Unsettled],
            Some(Violation::Lost),
        ),
        (
            SendResult::Confirmed,
            &[Rejected, Acked],
            Some(Violation::RejectIgnored),
        ),
        (SendResult::Confirmed, &[Acked], None),
        (SendResult::Confirmed, &[Unsettled, Unsettled, Drained], None),
        (SendResult::Confirmed, &[Rejected, DeadLetter], None),
        (SendResult::Confirmed, &[], Some(Violation::Lost)),
        (SendResult::Confirmed, &[Rejected], Some(Violation::Lost)),
        (SendResult::Unknown, &[], None),
        (SendResult::Unknown, &[Unsettled], Some(Violation::Lost)),
        (
            SendResult::Unknown,
            &[Drained, Drained],
            Some(Violation::Duplicate),
        ),
        (SendResult::NotSent, &[], None),
        (
            SendResult::NotSent,
            &[Drained],
            Some(Violation::NotSentButDelivered),
        ),
    ];
    for (result, outcomes, violation) in cases {
        expect_violation(&create_single_message_history(result, outcomes), violation)?;
    }
    Ok(())
}

pub async fn duplicate_is_allowed_only_after_fault_that_can_cause_it() -> Result<()> {
    use DeliveryOutcome::*;
    let cases: [(&[DeliveryOutcome], _, _, _); 8] = [
        (&[Acked, Acked], Fault::Disconnect, create_span(11, 12), true),
        (&[Acked, Acked], Fault::Disconnect, create_span(5, 6), false),
        (&[Acked, Acked], Fault::Disconnect, create_span(17, 18), false),
        (
            &[Acked, Acked, Acked],
            Fault::Disconnect,
            create_span(11, 12),
            false,
        ),
        (&[Acked, Acked], Fault::Reload, create_span(11, 12), false),
        (
            &[Acked, Drained],
            Fault::RestartSidecar,
            create_span(11, 12),
            false,
        ),
        (
            &[AckUnconfirmed, Drained],
            Fault::KillApp,
            create_span(11, 12),
            true,
        ),
        (&[Drained, Drained], Fault::Disconnect, create_span(11, 12), false),
    ];
    for (outcomes, fault, fault_span, is_allowed) in cases {
        let history = History {
            faults: vec![(fault, fault_span)],
            ..create_single_message_history(SendResult::Confirmed, outcomes)
        };
        expect_violation(&history, (!is_allowed).then_some(Violation::Duplicate))?;
    }
    let history = History {
        faults: vec![(Fault::Disconnect, create_span(17, 18))],
        ..create_single_message_history(SendResult::Confirmed, &[Rejected, Rejected, DeadLetter])
    };
    expect_violation(&history, None)?;
    for (fault_span, violation) in [
        (create_span(17, 18), None),
        (create_span(21, 22), Some(Violation::Duplicate)),
    ] {
        let mut request_history =
            create_single_message_history(SendResult::Confirmed, &[AckUnconfirmed, AckUnconfirmed]);
        for delivery in &mut request_history.deliveries {
            delivery.workload = Workload::Requested;
        }
        expect_violation(
            &History {
                faults: vec![(Fault::Disconnect, fault_span)],
                ..request_history
            },
            violation,
        )?;
    }
    Ok(())
}

pub async fn late_request_is_allowed_only_during_suspension() -> Result<()> {
    for (fault, violation) in [
        (Fault::SuspendSidecar, None),
        (Fault::SuspendBroker, Some(Violation::Late)),
    ] {
        let requests = vec![RequestRecord {
            workload: Workload::Requested,
            span: create_span(0, 10),
            timeout: secs(2),
        }];
        expect_violation(
            &History {
                requests,
                faults: vec![(fault, create_span(1, 9))],
                ..History::default()
            },
            violation,
        )?;
    }
    Ok(())
}

pub async fn changed_order_body_or_queue_is_detected() -> Result<()> {
    let cases = [
        (Workload::Stored, [format_body(0), format_body(1)], None),
        (
            Workload::Stored,
            [format_body(1), format_body(0)],
            Some(Violation::OutOfOrder),
        ),
        (
            Workload::Stored,
            [format_body(0) + "!", format_body(1)],
            Some(Violation::ProtocolError),
        ),
        (
            Workload::Pushed,
            [format_body(0), format_body(1)],
            Some(Violation::ProtocolError),
        ),
    ];
    for (workload, bodies, violation) in cases {
        let mut history = History::default();
        history.begin_sends(Workload::Stored, 0, secs(0), 2);
        for body in bodies {
            if let Some(index) = history.record_delivery(workload, &body, secs(1), DeliveryOutcome::Drained) {
                history.record_confirm(history.deliveries[index].number);
            }
        }
        expect_violation(&history, violation)?;
    }
    Ok(())
}

pub async fn changed_mixed_message_is_detected() -> Result<()> {
    let is_large = |number: &usize| Content::generate(*number).body.len() >= LARGE_BODY_BYTES;
    let number = (0..).find(is_large).unwrap_or_default();
    let cases: [(fn(&mut Content), _); 6] = [
        (|_| {}, false),
        (|content| content.properties = None, false),
        (|content| _ = content.body.pop(), true),
        (
            |content| content.body[32 * 1024..96 * 1024].rotate_left(32 * 1024),
            true,
        ),
        (|content| content.content_type.clear(), true),
        (|content| content.properties = Some(serde_json::json!({})), true),
    ];
    for (edit, is_changed) in cases {
        let mut history = History::default();
        history.begin_sends(Workload::Mixed, 0, secs(0), number + 1);
        let mut content = Content::generate(number);
        edit(&mut content);
        history.record_mixed_delivery(&content, secs(1), DeliveryOutcome::Acked);
        expect_violation(&history, is_changed.then_some(Violation::ProtocolError))?;
    }
    Ok(())
}

pub async fn delivery_count_must_follow_handler_response() -> Result<()> {
    let busy = Behavior::BusyAtFirst(503);
    let excess_counts = vec![1; 2 * MAX_DELIVERIES as usize + 1];
    let cases = [
        (busy, vec![1, 1], false, true),
        (busy, vec![1, 2], false, false),
        (busy, vec![1, 2], true, true),
        (Behavior::AlwaysFail, (1..=MAX_DELIVERIES).collect(), false, true),
        (Behavior::AlwaysFail, vec![MAX_DELIVERIES + 1], true, false),
        (Behavior::AlwaysFail, excess_counts.clone(), false, false),
        (Behavior::AlwaysFail, excess_counts, true, true),
    ];
    for (behavior, delivery_counts, has_fault, is_allowed) in cases {
        let create_call = |(index, delivery_count): (u64, u32)| HandlerCall {
            at: secs(10 * index),
            delivery_count,
            behavior,
        };
        let calls = (1..).zip(delivery_counts).map(create_call).collect();
        let history = History {
            handler_calls: [(0, calls)].into(),
            faults: Vec::from_iter(has_fault.then_some((Fault::Disconnect, create_span(14, 15)))),
            ..History::default()
        };
        expect_violation(&history, (!is_allowed).then_some(Violation::WrongDeliveryCount))?;
    }
    Ok(())
}

pub async fn only_message_that_always_fails_may_be_dead_lettered() -> Result<()> {
    for (behavior, violation) in [
        (Behavior::AlwaysFail, None),
        (Behavior::Reject(413), None),
        (Behavior::Accept, Some(Violation::WrongDeadLetter)),
        (Behavior::Redirect, Some(Violation::WrongDeadLetter)),
        (Behavior::BusyAtFirst(429), Some(Violation::WrongDeadLetter)),
        (Behavior::FailAtFirst(404), Some(Violation::WrongDeadLetter)),
    ] {
        let number = (0..)
            .find(|number| Behavior::for_message(*number) == behavior)
            .unwrap_or_default();
        let mut history = History::default();
        history.begin_sends(Workload::Failing, 0, secs(0), number + 1);
        history.record_delivery(
            Workload::Failing,
            &format_body(number),
            secs(1),
            DeliveryOutcome::DeadLetter,
        );
        expect_violation(&history, violation)?;
    }
    Ok(())
}

pub async fn responder_error_must_belong_to_its_request() -> Result<()> {
    let refusal = format_refusal(0).unwrap_or_default();
    let cases = [
        (vec![], vec![(0, refusal.clone())], None),
        (vec![], vec![(1, refusal)], Some(Violation::WrongReply)),
        (
            vec![(0, format_reply(&format_body(0)))],
            vec![],
            Some(Violation::WrongReply),
        ),
    ];
    for (replies, responder_errors, violation) in cases {
        expect_violation(
            &History {
                replies,
                responder_errors,
                ..History::default()
            },
            violation,
        )?;
    }
    Ok(())
}

pub async fn run_without_required_event_is_incomplete() -> Result<()> {
    let mut history = History {
        large_delivery_count: 1,
        contended_nack_count: 1,
        responder_errors: vec![(0, String::new())],
        ..History::default()
    };
    for (number, behavior) in Behavior::FAILURES.into_iter().enumerate().skip(1) {
        let call = HandlerCall {
            at: secs(0),
            delivery_count: 1,
            behavior,
        };
        history.handler_calls.insert(number, vec![call]);
    }
    let missing_events = list_missing_events(&history);
    ensure!(
        missing_events == ["a dying consumer", "the handler behavior Redirect"],
        "{missing_events:?}"
    );
    Ok(())
}

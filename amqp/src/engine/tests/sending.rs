//! Transfers, credit and outcomes of sending links.

use super::*;

#[test]
fn unconfirmed_send_has_unknown_outcome_when_connection_fails() {
    let mut fixture = Fixture::new(100);
    let link = fixture.attach_link("a", Role::Sender);
    fixture.receive_frame(&create_flow(0, 100, link, 0, 10), &[]);
    let mut first = fixture.send(link, "1");
    let mut second = fixture.send(link, "2");
    fixture.receive_frame(&create_accept(0, 0), &[]);
    fixture.engine.fail(Error::connection_lost("killed"));
    assert_matches!(first.try_recv(), Ok(Outcome::Accepted));
    assert_matches!(second.try_recv(), Ok(Outcome::Unknown(error)) if error.kind() == ErrorKind::ConnectionLost);
}

#[test]
fn multi_frame_send_completes_after_caller_cancels() {
    let mut fixture = Fixture::new(1);
    let link = fixture.attach_link("a", Role::Sender);
    fixture.receive_frame(&create_flow(0, 1, link, 0, 10), &[]);
    let body: Vec<u8> = (0..200_000).map(|offset| offset as u8).collect();
    drop(fixture.send(link, body.clone()));
    assert!(
        !fixture.session().can_send(link),
        "no transfer may be interleaved with its frames"
    );

    fixture.receive_frame(&create_flow(1, 100, link, 0, 10), &[]);
    let frames = fixture.take_frames::<Transfer>(TRANSFER);
    assert_eq!(
        frames.iter().map(|(frame, _)| frame.more).collect::<Vec<_>>(),
        [true, true, true, false]
    );
    assert_eq!(
        frames
            .into_iter()
            .flat_map(|(_, payload)| payload)
            .collect::<Vec<_>>(),
        body
    );
    assert!(fixture.session().can_send(link));
}

#[test]
fn pending_credit_is_written_before_later_transfer() {
    let mut fixture = Fixture::new(100);
    let requests = fixture.attach_link("a", Role::Sender);
    let responses = fixture.attach_link("b", Role::Receiver);
    fixture.receive_frame(&create_flow(0, 100, requests, 0, 1), &[]);
    fixture.session().add_credit(responses, 1, false);
    fixture.send(requests, "request");
    assert!(fixture.take_frames::<End>(END).is_empty());
    assert!(fixture.unread_frames.last().unwrap().ends_with(b"request"));
}

#[test]
fn serial_numbers_wrap_at_u32_max() {
    let start = u32::MAX - 1;
    let mut fixture = Fixture::new(100);
    let link = fixture.attach_link("a", Role::Sender);
    let session = fixture.session();
    session.next_delivery_id = start;
    session.next_outgoing_id = start;
    session.link(link).delivery_count = start;
    fixture.receive_frame(&create_flow(start, 100, link, start, 4), &[]);
    let outcomes: Vec<_> = (0..4).map(|_| fixture.send(link, "x")).collect();
    assert!(!fixture.session().can_send(link));

    // The broker has received only the first of the four transfers.
    fixture.receive_frame(&create_flow(u32::MAX, 100, link, u32::MAX, 10), &[]);
    assert_eq!(fixture.session().link(link).credit, 7);
    fixture.receive_frame(&create_accept(start, 1), &[]);
    assert!(
        outcomes
            .into_iter()
            .all(|mut outcome| matches!(outcome.try_recv(), Ok(Outcome::Accepted)))
    );
}

#[test]
fn detach_fails_only_sends_of_that_link() {
    let mut fixture = Fixture::new(100);
    let links = ["a", "b"].map(|name| fixture.attach_link(name, Role::Sender));
    let [mut lost, mut unaffected] = links.map(|link| {
        fixture.receive_frame(&create_flow(0, 100, link, 0, 1), &[]);
        fixture.send(link, "x")
    });
    fixture.receive_frame(&create_detach(links[0]), &[]);
    fixture.receive_frame(&create_accept(0, i32::MAX as u32), &[]);
    assert_matches!(lost.try_recv(), Ok(Outcome::Unknown(_)));
    assert_matches!(unaffected.try_recv(), Ok(Outcome::Accepted));
}

#[test]
fn sender_is_detached_only_after_confirm_timeout_with_cancelled_send() {
    let mut fixture = Fixture::new(100);
    let [stalled, pending, slow, idle] =
        ["a", "b", "c", "d"].map(|name| fixture.attach_link(name, Role::Sender));
    for link in [stalled, pending, slow, idle] {
        fixture.receive_frame(&create_flow(0, 100, link, 0, 10), &[]);
    }
    drop([slow, slow, stalled].map(|link| fixture.send(link, "cancelled")));
    let [mut stalled_outcome, _pending_outcome] =
        [stalled, pending].map(|link| fixture.send(link, "awaited"));
    let get_detached_after = |fixture: &mut Fixture, seconds| {
        fixture
            .engine
            .detach_stalled_senders(Duration::from_secs(seconds));
        [stalled, pending, slow, idle].map(|link| fixture.session().link(link).has_sent_detach())
    };
    assert_eq!(get_detached_after(&mut fixture, 29), [false; 4]);
    fixture.receive_frame(&create_accept(0, 0), &[]);
    assert_eq!(get_detached_after(&mut fixture, 1), [true, false, false, false]);

    assert_matches!(
        stalled_outcome.try_recv(),
        Err(oneshot::error::TryRecvError::Empty)
    );
    fixture.receive_frame(&create_detach(stalled), &[]);
    assert_matches!(stalled_outcome.try_recv(), Ok(Outcome::Unknown(error)) if error.kind() == ErrorKind::ConnectionLost);
}

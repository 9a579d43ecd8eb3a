//! Credit and settlement of receiving links.

use super::*;

#[test]
fn deliveries_to_released_receiver_are_not_settled() {
    let mut fixture = Fixture::new(100);
    let link = fixture.attach_link("a", Role::Receiver);
    fixture.session().add_credit(link, 2, false);
    fixture.receive_frame(&create_transfer(link, 0, false), b"arrived");
    fixture.release(link);
    fixture.receive_frame(&create_transfer(link, 1, false), b"late");
    fixture.receive_frame(&create_detach(link), &[]);
    assert!(fixture.take_frames::<Disposition>(DISPOSITION).is_empty());
    assert!(fixture.session().error().is_none());
    assert_eq!(fixture.session().link_count(), 0);
}

#[test]
fn consecutive_acks_share_frame_and_precede_detach() {
    let mut fixture = Fixture::new(100);
    let link = fixture.attach_link("a", Role::Receiver);
    for id in [2, 0, 1, 5, u32::MAX] {
        let (session, output) = fixture.engine.session(0);
        session.settle_delivery(id, Settlement::Accept, output);
    }
    fixture.release(link);
    assert!(fixture.take_frames::<End>(END).is_empty());
    assert!(
        fixture
            .unread_frames
            .last()
            .unwrap()
            .starts_with(&encode_frame(&create_detach(link), &[]))
    );
    let ranges: Vec<_> = fixture
        .take_frames::<Disposition>(DISPOSITION)
        .iter()
        .map(|(disposition, _)| (disposition.first, disposition.last))
        .collect();
    assert_eq!(ranges, [(0, Some(2)), (5, Some(5)), (u32::MAX, Some(u32::MAX))]);
}

#[test]
fn deferred_acks_are_written_only_by_transaction_detach_or_close() {
    let defer_ack = || {
        let mut fixture = Fixture::new(100);
        let link = fixture.attach_link("a", Role::Receiver);
        let (session, output) = fixture.engine.session(0);
        session.set_ack_mode(AckMode::Deferred);
        session.settle_delivery(7, Settlement::Accept, output);
        session.add_credit(link, 1, false);
        assert!(fixture.take_last_flow().is_some() && !fixture.engine.has_pending_acks());
        assert!(fixture.take_frames::<Disposition>(DISPOSITION).is_empty());
        (fixture, link)
    };
    let take_ack_state = |mut fixture: Fixture| {
        fixture
            .take_frames::<Disposition>(DISPOSITION)
            .pop()
            .and_then(|(disposition, _)| disposition.state)
    };

    let (mut fixture, _) = defer_ack();
    let (session, output) = fixture.engine.session(0);
    assert_eq!(session.write_acks(Some(&TransactionId("t".into())), output), 1);
    assert_matches!(take_ack_state(fixture), Some(DeliveryState::TransactionalState(state)) if state.txn_id == b"t");

    let (mut fixture, link) = defer_ack();
    fixture.release(link);
    assert_matches!(take_ack_state(fixture), Some(DeliveryState::Accepted(_)));

    let (mut fixture, _) = defer_ack();
    fixture.engine.close();
    assert_matches!(take_ack_state(fixture), Some(DeliveryState::Accepted(_)));
}

#[test]
fn ack_batch_below_threshold_requests_no_transaction() {
    let mut fixture = Fixture::new(100);
    for count in [
        ACK_BATCH_THRESHOLD - 1,
        ACK_BATCH_THRESHOLD - 1,
        ACK_BATCH_THRESHOLD,
    ] {
        let (session, output) = fixture.engine.session(0);
        for id in 0..count {
            session.settle_delivery(id as u32, Settlement::Accept, output);
        }
        fixture.engine.flush();
        assert_eq!(
            fixture.session().take_ack_threshold_flag(),
            count == ACK_BATCH_THRESHOLD
        );
    }
}

#[test]
fn delivery_count_includes_drained_credit() {
    let mut fixture = Fixture::new(100);
    let link = fixture.attach_link("a", Role::Receiver);
    fixture.session().add_credit(link, 10, true);
    assert!(fixture.take_last_flow().unwrap().drain);
    assert_eq!(fixture.session().link(link).receiver().drain_repeat_count, 0);
    fixture.engine.repeat_drains();
    assert_eq!(fixture.session().link(link).receiver().drain_repeat_count, 1);
    assert!(
        fixture.take_last_flow().unwrap().drain,
        "the drain is repeated until it completes"
    );

    fixture.receive_frame(&create_transfer(link, 0, false), b"only");
    fixture.receive_frame(
        &Flow {
            drain: true,
            ..create_flow(0, 100, link, 10, 0)
        },
        &[],
    );
    assert!(!fixture.session().link(link).is_draining());

    fixture.session().add_credit(link, 3, false);
    let next = fixture.take_last_flow().unwrap();
    assert_eq!(
        (next.delivery_count, next.link_credit, next.drain),
        (Some(10), Some(3), false)
    );
}

#[test]
fn pending_credit_prevents_ack_delay() {
    let mut fixture = Fixture::new(100);
    let link = fixture.attach_link("a", Role::Receiver);
    fixture.receive_frame(&create_transfer(link, 0, false), b"body");
    fixture.take_last_flow();
    let (session, output) = fixture.engine.session(0);
    session.settle_delivery(0, Settlement::Accept, output);
    assert!(fixture.engine.has_pending_acks() && !fixture.engine.has_urgent_output());
    fixture.session().add_credit(link, 1, false);
    assert!(fixture.engine.has_urgent_output());
    assert_eq!(fixture.take_frames::<Disposition>(DISPOSITION).len(), 1);
    assert!(!fixture.engine.has_pending_acks() && !fixture.engine.has_urgent_output());
}

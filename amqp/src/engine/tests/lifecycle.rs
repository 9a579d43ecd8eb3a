//! The lifecycles of connections, sessions and links.

use super::*;

#[test]
fn session_released_before_begin_response_delays_end() {
    let mut fixture = Fixture::new(100);
    let channel = fixture.engine.begin_session().unwrap().unwrap();
    fixture.engine.release_session(channel);
    assert!(fixture.take_frames::<End>(END).is_empty());
    fixture.receive_frame(
        &Begin {
            remote_channel: Some(channel),
            ..create_begin(100)
        },
        &[],
    );
    assert_eq!(fixture.take_frames::<End>(END).len(), 1);
}

#[test]
fn session_end_waits_for_receiver_detaches() {
    let mut fixture = Fixture::new(100);
    let links = [
        fixture.attach_link("a", Role::Receiver),
        fixture.attach_link("b", Role::Receiver),
        fixture.attach_link("c", Role::Sender),
    ];
    for link in links {
        fixture.release(link);
    }
    fixture.engine.release_session(0);
    fixture.receive_frame(&create_detach(links[1]), &[]);
    assert!(fixture.take_frames::<End>(END).is_empty());
    fixture.receive_frame(&create_detach(links[0]), &[]);
    assert_eq!(fixture.take_frames::<End>(END).len(), 1);
    fixture.receive_frame(&create_detach(links[2]), &[]);
    fixture.receive_frame(&End { error: None }, &[]);
    assert!(fixture.take_frames::<End>(END).is_empty());
    assert_eq!(fixture.engine.begin_session().unwrap(), Some(0));
}

#[test]
fn connection_close_waits_for_receiver_detaches() {
    let responses: [fn(&mut Fixture); 2] = [
        |fixture| fixture.receive_frame(&create_detach(0), &[]),
        |fixture| fixture.receive_frame(&End { error: None }, &[]),
    ];
    for (response, is_released) in responses
        .into_iter()
        .flat_map(|response| [(response, false), (response, true)])
    {
        let mut fixture = Fixture::new(100);
        let link = fixture.attach_link("a", Role::Receiver);
        if is_released {
            fixture.release(link);
            fixture.engine.release_session(0);
        }
        fixture.engine.close();
        assert_eq!(fixture.take_frames::<Detach>(DETACH).len(), 1);
        assert!(fixture.take_frames::<Close>(CLOSE).is_empty());
        response(&mut fixture);
        assert!(fixture.take_frames::<Detach>(DETACH).is_empty());
        assert!(
            fixture
                .unread_frames
                .last()
                .unwrap()
                .ends_with(&encode_frame(&Close { error: None }, &[]))
        );
        assert_eq!(fixture.take_frames::<End>(END).len(), usize::from(is_released));
    }
}

#[test]
fn cancelled_attach_leaves_session_usable() {
    let mut fixture = Fixture::new(100);
    let abandoned = fixture.request_link("a", Role::Sender);
    fixture.release(abandoned);
    let next = fixture.attach_link("b", Role::Sender);
    assert_ne!(next, abandoned, "the broker may still be using that handle");

    fixture.receive_frame(&create_attach("a", Role::Receiver), &[]);
    fixture.receive_frame(&create_detach(0), &[]);
    assert_eq!(fixture.take_frames::<Detach>(DETACH).len(), 1);
    assert!(fixture.session().error().is_none() && fixture.session().link(next).error().is_none());
    assert_eq!(fixture.session().link_count(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, ..crate::create_proptest_config() })]

    #[test]
    fn corrupt_frames_cause_no_panic(corruptions in prop::collection::vec((0..7usize, 8..120usize, any::<u8>()), 1..4)) {
        let mut fixture = Fixture::new(100);
        let sender = fixture.attach_link("a", Role::Sender);
        let receiver = fixture.attach_link("b", Role::Receiver);
        fixture.receive_frame(&create_flow(0, 100, sender, 0, 5), &[]);
        let _outcome = fixture.send(sender, "x");
        fixture.request_link("c", Role::Receiver);
        let mut frames = [
            encode_frame(&create_attach("c", Role::Sender), &[]),
            encode_frame(&create_flow(0, 100, sender, 0, 5), &[]),
            encode_frame(&create_transfer(receiver, 0, false), b"body"),
            encode_frame(&create_accept(0, 0), &[]),
            encode_frame(&create_detach(sender), &[]),
            encode_frame(&create_begin(1), &[]),
            encode_frame(&End { error: None }, &[]),
        ];
        for (frame, offset, byte) in corruptions {
            if let Some(original) = frames[frame].get_mut(offset) {
                *original = byte;
            }
        }
        let _ = frames.iter().try_for_each(|bytes| fixture.engine.on_frame(&Frame::parse(bytes)?.unwrap()));
        fixture.release(sender);
        fixture.release(receiver);
        fixture.engine.close();
        prop_assert!(fixture.engine.error().is_some());
    }
}

#[derive(Clone, Copy, Debug)]
enum Event {
    /// The application drops its handle.
    Release,
    /// The broker's attach or begin arrives.
    PeerOpens,
    /// The broker's detach or end arrives.
    PeerCloses,
}

/// Every order in which the protocol allows the events, with the index of the event after which the client
/// must have written its detach, and its end.
const EVENT_ORDERS: [([Event; 3], usize, usize); 3] = [
    ([Event::Release, Event::PeerOpens, Event::PeerCloses], 0, 1),
    ([Event::PeerOpens, Event::Release, Event::PeerCloses], 1, 1),
    ([Event::PeerOpens, Event::PeerCloses, Event::Release], 1, 1),
];

#[test]
fn link_writes_one_detach_and_is_freed_after_last_event_in_any_order() {
    for (events, detach_index, _) in EVENT_ORDERS {
        for (role, peer_role) in [(Role::Sender, Role::Receiver), (Role::Receiver, Role::Sender)] {
            let mut fixture = Fixture::new(100);
            let link = fixture.request_link("a", role);
            for (index, event) in events.into_iter().enumerate() {
                match event {
                    Event::Release => fixture.release(link),
                    Event::PeerOpens => fixture.receive_frame(&create_attach("a", peer_role.clone()), &[]),
                    Event::PeerCloses => fixture.receive_frame(&create_detach(link), &[]),
                }
                let detach_count = fixture.take_frames::<Detach>(DETACH).len();
                assert_eq!(
                    detach_count,
                    usize::from(index == detach_index),
                    "{events:?}, {index}"
                );
                assert_eq!(
                    fixture.session().link_count(),
                    usize::from(index < 2),
                    "{events:?}, {index}"
                );
            }
        }
    }
}

#[test]
fn session_writes_one_end_and_is_freed_after_last_event_in_any_order() {
    for (events, _, end_index) in EVENT_ORDERS {
        let mut fixture = Fixture::new(100);
        let channel = fixture.engine.begin_session().unwrap().unwrap();
        let begin = Begin {
            remote_channel: Some(channel),
            ..create_begin(100)
        };
        for (index, event) in events.into_iter().enumerate() {
            match event {
                Event::Release => fixture.engine.release_session(channel),
                Event::PeerOpens => fixture.receive_frame(&begin, &[]),
                Event::PeerCloses => fixture.receive_frame(&End { error: None }, &[]),
            }
            let end_count = fixture.take_frames::<End>(END).len();
            assert_eq!(end_count, usize::from(index == end_index), "{events:?}, {index}");
            let is_freed = fixture.engine.sessions[usize::from(channel)].is_none();
            assert_eq!(is_freed, index == 2, "{events:?}, {index}");
        }
    }
}

#[test]
fn failed_connection_writes_no_detach_end_or_close() {
    let mut fixture = Fixture::new(100);
    let link = fixture.attach_link("a", Role::Receiver);
    fixture.engine.output.take_bytes();

    fixture.engine.fail(Error::connection_lost("connection reset"));
    fixture.release(link);
    assert_eq!(fixture.session().link_count(), 0);
    fixture.engine.release_session(0);
    fixture.engine.close();
    fixture.engine.flush();

    assert!(fixture.engine.output.is_empty());
}

#[test]
fn repeated_close_writes_one_close_frame_and_rejects_new_sessions() {
    let mut fixture = Fixture::new(100);
    let link = fixture.attach_link("a", Role::Sender);

    fixture.engine.close();
    fixture.engine.close();
    fixture.receive_frame(&create_detach(link), &[]);

    assert_eq!(fixture.take_frames::<Close>(CLOSE).len(), 1);
    assert!(fixture.engine.begin_session().is_err());
}

//! The session window under the memory budget.

use super::*;

#[test]
fn oversize_message_is_truncated() {
    let mut fixture = Fixture::new(100);
    let link = fixture.attach_link("a", Role::Receiver);
    for index in 0..=40 {
        fixture.receive_frame(&create_transfer(link, 0, index < 40), &[7; 60_000]);
    }
    let delivery = fixture
        .session()
        .link(link)
        .receiver()
        .received_deliveries
        .pop_front()
        .unwrap();
    assert!(delivery.is_oversize && delivery.payload.len() <= 64 * 1024);
}

/// A broker that sends messages of one size, as fast as the session window allows.
struct Broker {
    fixture: Fixture,
    link: u32,
    window: u32,
    frames_per_message: usize,
    sent_frames: usize,
    total_frames: usize,
}

const LARGE_MESSAGE_BYTES: usize = 16 << 20;

impl Broker {
    fn new(memory_budget: &Arc<MemoryBudget>, message_bytes: usize, message_count: u32) -> Self {
        let mut fixture = Fixture::with_budget(memory_budget, 100);
        let link = fixture.attach_link("a", Role::Receiver);
        fixture.session().add_credit(link, message_count, false);
        let frames_per_message = message_bytes / ANNOUNCED_FRAME_BYTES;
        Self {
            window: fixture.take_last_flow().unwrap().incoming_window,
            fixture,
            link,
            frames_per_message,
            sent_frames: 0,
            total_frames: frames_per_message * message_count as usize,
        }
    }

    /// Sends all frames that the window allows. Returns false if there were none.
    fn use_window(&mut self) -> bool {
        if let Some(flow) = self.fixture.take_last_flow() {
            self.window = flow.incoming_window;
        }
        let initial_frames = self.sent_frames;
        while self.window > 0 && !self.is_done() {
            let id = (self.sent_frames / self.frames_per_message) as u32;
            self.window -= 1;
            self.sent_frames += 1;
            let more = !self.sent_frames.is_multiple_of(self.frames_per_message);
            self.fixture
                .receive_frame(&create_transfer(self.link, id, more), &[7; ANNOUNCED_FRAME_BYTES]);
        }
        self.sent_frames > initial_frames
    }

    fn send_until_blocked(&mut self) {
        while self.use_window() {}
    }

    fn is_done(&self) -> bool {
        self.sent_frames == self.total_frames
    }

    /// The bytes that the broker has sent or is still allowed to send.
    fn get_committed_bytes(&self) -> usize {
        (self.sent_frames + self.window as usize) * ANNOUNCED_FRAME_BYTES
    }

    fn drop_messages(&mut self) {
        let link = self.fixture.session().link(self.link);
        link.receiver().received_deliveries.clear();
    }
}

#[test]
fn window_stays_closed_until_session_drops_its_messages() {
    let mut broker = Broker::new(&create_budget(MAX_MESSAGE_BYTES), ANNOUNCED_FRAME_BYTES, 100_000);
    broker.send_until_blocked();
    assert!(broker.get_committed_bytes() < TOTAL_BYTES / 2);
    assert!(broker.fixture.session().budget.is_backpressured());

    broker.drop_messages();
    assert!(broker.use_window());
}

#[test]
fn large_messages_on_many_sessions_complete_within_budget() {
    let memory_budget = create_budget(LARGE_MESSAGE_BYTES);
    memory_budget.set_share_count(30);
    let mut brokers: Vec<_> = (0..30)
        .map(|_| Broker::new(&memory_budget, LARGE_MESSAGE_BYTES, 1))
        .collect();
    // Finished sessions stay open, and keep what is left of their windows.
    let mut idle_brokers = Vec::new();
    while !brokers.is_empty() {
        while brokers
            .iter_mut()
            .fold(false, |has_sent, broker| broker.use_window() | has_sent)
        {}
        assert!(brokers.iter().map(Broker::get_committed_bytes).sum::<usize>() <= TOTAL_BYTES);
        let index = brokers.iter().position(Broker::is_done);
        let mut broker = brokers.remove(index.expect("no message was completed"));
        broker.drop_messages();
        broker.use_window();
        idle_brokers.push(broker);
    }
}

#[test]
fn large_and_small_messages_arrive_while_other_sessions_are_stalled() {
    let memory_budget = create_budget(LARGE_MESSAGE_BYTES);
    memory_budget.set_share_count(22);
    let mut brokers = Vec::new();
    let shapes = [(ANNOUNCED_FRAME_BYTES, 100_000); 20];
    for (message_bytes, message_count) in [
        &shapes[..],
        &[(LARGE_MESSAGE_BYTES, 1), (ANNOUNCED_FRAME_BYTES, 5)],
    ]
    .concat()
    {
        let mut broker = Broker::new(&memory_budget, message_bytes, message_count);
        broker.send_until_blocked();
        assert_eq!(broker.is_done(), message_count < 100_000);
        brokers.push(broker);
    }
}

#[test]
fn window_is_wide_only_for_a_fast_stream_of_single_frame_messages() {
    // Frames in each message, credit, and the expected window in bytes.
    for (frames_per_message, credit, expected) in [(1, 8, 1 << 20), (1, 1000, 16 << 20), (4, 1000, 2 << 20)] {
        let message_bytes = frames_per_message * ANNOUNCED_FRAME_BYTES;
        let mut broker = Broker::new(&create_budget(MAX_MESSAGE_BYTES), message_bytes, credit);
        broker.use_window();
        broker.fixture.session().add_credit(broker.link, 1, false);
        let window = broker.fixture.take_last_flow().unwrap().incoming_window;
        assert_eq!(window as usize * ANNOUNCED_FRAME_BYTES, expected);
    }
}

#[test]
fn sends_wait_while_copied_output_is_not_written() {
    let mut fixture = Fixture::new(10_000);
    let link = fixture.attach_link("a", Role::Sender);
    fixture.receive_frame(&create_flow(0, 10_000, link, 0, 10_000), &[]);
    while fixture.session().can_send(link) {
        drop(fixture.send(link, vec![7; 4096]));
    }
    assert!(fixture.engine.output.take_bytes().len() < 1 << 20);
    fixture.engine.on_output_written();
    assert!(fixture.session().can_send(link));
}

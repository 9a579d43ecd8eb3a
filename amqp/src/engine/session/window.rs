//! Chooses the size of a session's incoming window. The memory budget may grant less.
//!
//! A frame reserves its maximum size however small its message is, so the window is only as large as the traffic
//! needs: the link credit for single-frame deliveries, and more than [`NARROW_FRAMES`] only after the broker has
//! used most of a window between two flows, or has sent many frames within one timer tick.

/// The window in the begin frame. Nothing can arrive before a link has credit, so it is not reserved until then.
pub const INITIAL_FRAMES: u32 = 1;
/// The largest window at first, and for multi-frame deliveries.
const NARROW_FRAMES: u32 = 64;
/// The largest window for a stream of single-frame deliveries.
const WIDE_FRAMES: u32 = 512;
/// From this many frames in one tick, a narrow window could limit the rate on a network with latency.
const FAST_FRAMES_PER_TICK: u32 = 1024;

/// The recent deliveries of a session.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Traffic {
    /// No link has had credit.
    None,
    SingleFrame,
    MultiFrame,
}

/// A session's incoming window, in frames.
pub struct IncomingWindow {
    remaining_frames: u32,
    /// The size after the last refill.
    refilled_frames: u32,
    /// The limit for single-frame deliveries.
    max_frames: u32,
    frames_since_tick: u32,
    traffic: Traffic,
}

impl IncomingWindow {
    pub fn new() -> Self {
        Self {
            remaining_frames: INITIAL_FRAMES,
            refilled_frames: INITIAL_FRAMES,
            max_frames: NARROW_FRAMES,
            frames_since_tick: 0,
            traffic: Traffic::None,
        }
    }

    pub fn remaining_frames(&self) -> u32 {
        self.remaining_frames
    }

    /// Returns true once a link has had credit.
    pub fn is_in_use(&self) -> bool {
        self.traffic != Traffic::None
    }

    pub fn is_half_used(&self) -> bool {
        self.is_in_use() && self.remaining_frames <= self.refilled_frames / 2
    }

    pub fn record_credit(&mut self) {
        if self.traffic == Traffic::None {
            self.traffic = Traffic::SingleFrame;
        }
    }

    pub fn record_frame(&mut self, is_whole_delivery: bool) {
        self.remaining_frames = self.remaining_frames.saturating_sub(1);
        self.frames_since_tick = self.frames_since_tick.saturating_add(1);
        self.traffic = if is_whole_delivery {
            Traffic::SingleFrame
        } else {
            Traffic::MultiFrame
        };
    }

    pub fn record_tick(&mut self) {
        self.frames_since_tick = 0;
    }

    /// Calls `reserve` with the size that the window should have for a total link credit of `credit`, and sets it
    /// to the size that `reserve` returns, which must not be smaller than the window is. Returns true if the window has grown.
    pub fn refill(&mut self, credit: u32, reserve: impl FnOnce(u32) -> u32) -> bool {
        let target_frames = if self.traffic == Traffic::MultiFrame {
            NARROW_FRAMES
        } else {
            if self.refilled_frames - self.remaining_frames >= self.max_frames / 4 * 3
                || self.frames_since_tick >= FAST_FRAMES_PER_TICK
            {
                self.max_frames = WIDE_FRAMES;
            }
            credit.min(self.max_frames)
        };
        let frames = reserve(target_frames);
        let has_grown = frames > self.remaining_frames;
        self.remaining_frames = frames;
        self.refilled_frames = frames;
        has_grown
    }
}

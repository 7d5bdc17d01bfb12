//! Single decisions at their edges, which the simulation passes too coarsely to pin down.

mod delivery;
mod roots;
mod scene;
mod supply;
mod timing;

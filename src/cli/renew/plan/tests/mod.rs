//! Single decisions at their edges, which the simulation passes too coarsely to pin down.
//!
//! cargo-mutants leaves three changes of `plan/` unnoticed. Two turn `<` into `<=` where the agenda
//! picks the earliest time, and one turns `>` into `>=` where a pause is moved to the present. With
//! equal times, either choice is right.

mod delivery;
mod driver;
mod reports;
mod roots;
mod scene;
mod supply;
mod timing;

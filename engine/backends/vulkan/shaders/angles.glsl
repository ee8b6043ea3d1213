// (cosine, sine) of a pair's angle. `turns` has each pair's revolutions per position as a 64-bit fraction, since a
// float would lose the phase.
vec2 angle_of(Words2 turns, uint pair, uint position) {
    uint carry, dropped;
    umulExtended(turns.at[pair].x, position, carry, dropped);
    const float angle = int(turns.at[pair].y * position + carry) * (6.283185307 / 4294967296.);
    return vec2(cos(angle), sin(angle));
}

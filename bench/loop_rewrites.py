"""The programs of loop_programs.py, rewritten for numba with plain loops and fastmath."""

import math
from functools import partial

import numba
import numpy as np

from bench.loop_programs import (
    EMISSIONS,
    GRU,
    MELS,
    MOVES,
    START,
    WINDOW,
    Biquad,
    Decoder,
    Kalman,
    gelu,
    layer_norm,
)

njit = numba.njit(fastmath=True, error_model="numpy")


def decoder_for_numba():
    model, norm, activation = Decoder(), njit(layer_norm), njit(gelu)
    p = model.params
    parts = [(name, part) for name in p["blocks"][0] for part in p["blocks"][0][name]]
    stacked = [np.stack([block[name][part] for block in p["blocks"]]) for name, part in parts]

    @njit
    def forward(wte, wpe, g, b, g1, b1, g2, b2, wq, bq, wo, bo, wu, bu, wd, bd, ks, vs, token, pos):
        x = wte[token] + wpe[pos]
        layers, heads, _, size = ks.shape
        for i in range(layers):
            qkv = (norm(x, g1[i], b1[i]) @ wq[i] + bq[i]).reshape(3, heads, size)
            mixed = np.empty((heads, size))
            for h in range(heads):
                ks[i, h, pos], vs[i, h, pos] = qkv[1, h], qkv[2, h]
                scores = ks[i, h, : pos + 1] @ qkv[0, h] / math.sqrt(size)
                e = np.exp(scores - scores.max())
                mixed[h] = e / e.sum() @ vs[i, h, : pos + 1]
            x += mixed.ravel() @ wo[i] + bo[i]
            x += activation(norm(x, g2[i], b2[i]) @ wu[i] + bu[i]) @ wd[i] + bd[i]
        return wte @ norm(x, g, b)

    tables = p["wte"], p["wpe"], *p["ln_f"].values()
    return partial(forward, *tables, *stacked, model.keys, model.values)


def gru_for_numba():
    @njit
    def run(wx, b, gates, hh, xs):
        inputs, h, states = xs @ wx + b, np.zeros(32), np.empty((len(xs), 32))
        for t in range(len(xs)):
            zr = 1 / (1 + np.exp(-inputs[t, :64] - h @ gates))
            h = (1 - zr[:32]) * h + zr[:32] * np.tanh(inputs[t, 64:] + (zr[32:] * h) @ hh)
            states[t] = h
        return states

    wx, b = (np.hstack([GRU[gate + kind] for gate in "zrh"]) for kind in "xb")
    return partial(run, wx, b, np.hstack([GRU["zh"], GRU["rh"]]), GRU["hh"])


def kalman_for_numba():
    @njit
    def times(a, b):
        c = np.zeros((a.shape[0], b.shape[1]))
        for i in range(a.shape[0]):
            for k in range(a.shape[1]):
                for j in range(b.shape[1]):
                    c[i, j] += a[i, k] * b[k, j]
        return c

    @njit
    def update(F, H, Q, R, x, P, rejected, z):
        x[:] = F @ x
        P[:] = times(times(F, P), F.T) + Q
        y, PH = z - H @ x, times(P, H.T)
        inverse = np.linalg.inv(times(H, PH) + R)
        if y @ (inverse @ y) > 12.0:
            rejected[0] += 1
        else:
            K = times(PH, inverse)
            x += K @ y
            P -= times(times(K, H), P)
        return x[:3].copy(), rejected[0]

    k = Kalman()
    return partial(update, k.F, k.H, k.Q, k.R, k.x, k.P, np.zeros(1, np.int64))


def viterbi_for_numba():
    @njit
    def run(observed):
        T = len(observed)
        delta, back = np.full((T, 12), -1e300), np.zeros((T, 12), np.int64)
        delta[0] = START + EMISSIONS[:, observed[0]]
        for t in range(1, T):
            for i in range(12):
                for j in range(12):
                    score = delta[t - 1, i] + MOVES[i, j]
                    if score > delta[t, j]:
                        delta[t, j], back[t, j] = score, i
            for j in range(12):
                delta[t, j] += EMISSIONS[j, observed[t]]
        path = np.zeros(T, np.int64)
        path[-1] = np.argmax(delta[-1])
        for t in range(T - 2, -1, -1):
            path[t] = back[t + 1, path[t + 1]]
        return path, delta[-1].max()

    return run


def nms_for_numba():
    @njit
    def run(boxes, scores):
        order = np.flatnonzero(scores > 0.3)
        order = order[np.argsort(-scores[order])]
        b, alive = boxes[order], np.ones(len(order), np.bool_)
        areas = (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])
        for i in range(len(order)):
            if alive[i]:
                for j in range(i + 1, len(order)):
                    w = max(0.0, min(b[i, 2], b[j, 2]) - max(b[i, 0], b[j, 0]))
                    h = max(0.0, min(b[i, 3], b[j, 3]) - max(b[i, 1], b[j, 1]))
                    alive[j] &= w * h / (areas[i] + areas[j] - w * h) <= 0.45
        return b[alive], scores[order[alive]]

    return run


def log_mel_for_numba():
    turns = np.exp(-2j * np.pi * np.arange(256) / 512)
    places = np.array([int(f"{i:09b}"[::-1], 2) for i in range(400)])

    @njit
    def run(cos, sin, mels, audio):  # numba has no np.fft; this one does all frames at once
        count = (len(audio) - 400) // 160 + 1
        re, im = np.zeros((512, count)), np.zeros((512, count))
        for f in range(count):
            for i in range(400):
                at = f * 160 + i
                re[places[i], f] = (audio[at] - (0.97 * audio[at - 1] if at else 0.0)) * WINDOW[i]
        for stage in range(9):
            half = 1 << stage
            for start in range(0, 512, 2 * half):
                for k in range(half):
                    c, s, a = cos[k * 256 // half], sin[k * 256 // half], start + k
                    ra, ia, rb, ib = re[a], im[a], re[a + half], im[a + half]
                    for f in range(count):
                        u, v = rb[f] * c - ib[f] * s, rb[f] * s + ib[f] * c
                        ra[f], ia[f], rb[f], ib[f] = ra[f] + u, ia[f] + v, ra[f] - u, ia[f] - v
        mel = 10 * np.log10(np.maximum(mels @ (re[:257] ** 2 + im[:257] ** 2), 1e-10)).T
        return mel - mel.sum(axis=0) / count

    return partial(run, turns.real.copy(), turns.imag.copy(), MELS)


def biquad_for_numba():
    (b0, b1, b2), (_, a1, a2) = Biquad().b, Biquad().a

    @njit
    def process(state, block):
        out, z1, z2 = np.empty_like(block), state[0], state[1]
        for n in range(len(block)):
            out[n] = y = b0 * block[n] + z1
            z1, z2 = b1 * block[n] - a1 * y + z2, b2 * block[n] - a2 * y
        state[0], state[1] = z1, z2
        return out

    return partial(process, np.zeros(2))


def heat_for_numba():
    @njit
    def run(u, steps):
        rows, columns = u.shape
        old, new = u.copy(), u.copy()
        for _ in range(steps):
            for i in range(1, rows - 1):
                for j in range(1, columns - 1):
                    around = old[i + 1, j] + old[i - 1, j] + old[i, j + 1] + old[i, j - 1]
                    new[i, j] = old[i, j] + 0.2 * (around - 4 * old[i, j])
            for j in range(columns):
                new[0, j], new[-1, j] = new[1, j], 1.0
            old, new = new, old
        for i in range(rows):
            for j in range(columns):
                u[i, j] = old[i, j]
        return u.mean()

    return run

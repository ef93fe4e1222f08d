/* Levenberg-Marquardt for the logistic curve, with derivatives by hand and no safeguards. */

#include <math.h>
#include <string.h>

enum { SIZE = 4, MAX_ITERATIONS = 60 };

typedef struct {
    double params[SIZE], squares, products[SIZE], gram[SIZE][SIZE];
} Point;

static void sum_rows(const double *x, const double *y, int row_count, Point *point) {
    const double low = point->params[0], range = point->params[1] - low;
    const double mid = point->params[2], slope = point->params[3];
    double columns[SIZE + 1][row_count];
    for (int i = 0; i < row_count; i++) {
        const double fraction = 1 / (1 + exp(slope * (mid - x[i])));
        const double change = range * fraction * (1 - fraction);
        columns[0][i] = 1 - fraction;
        columns[1][i] = fraction;
        columns[2][i] = -slope * change;
        columns[3][i] = (x[i] - mid) * change;
        columns[SIZE][i] = y[i] - low - range * fraction;
    }
    for (int j = 0; j <= SIZE; j++)
        for (int k = 0; k <= j; k++) {
            double total = 0;
            for (int i = 0; i < row_count; i++) total += columns[j][i] * columns[k][i];
            if (j < SIZE) point->gram[j][k] = point->gram[k][j] = total;
            else if (k < SIZE) point->products[k] = total;
            else point->squares = total;
        }
}

/* Gauss-Jordan elimination in place, of the Gram matrix with its diagonal times 1 + damping. */
static void invert_gram(const Point *point, double damping, double inverse[SIZE][SIZE]) {
    memcpy(inverse, point->gram, sizeof point->gram);
    for (int j = 0; j < SIZE; j++) inverse[j][j] *= 1 + damping;
    for (int j = 0; j < SIZE; j++) {
        const double reciprocal = 1 / inverse[j][j];
        inverse[j][j] = 1;
        for (int k = 0; k < SIZE; k++) inverse[j][k] *= reciprocal;
        for (int i = 0; i < SIZE; i++) {
            if (i == j) continue;
            const double factor = inverse[i][j];
            inverse[i][j] = 0;
            for (int k = 0; k < SIZE; k++) inverse[i][k] -= factor * inverse[j][k];
        }
    }
}

/* Each fit ends with a step of under 3e-6 standard errors, as jaxreg's do. */
void fit_curves(const double *x, const double *ys, int count, int row_count, const double *start,
                double *params, double *errors) {
    for (int index = 0; index < count; index++, ys += row_count, params += SIZE, errors += SIZE) {
        Point best, trial;
        double damping = 1e-3, inverse[SIZE][SIZE];
        memcpy(best.params, start, sizeof best.params);
        sum_rows(x, ys, row_count, &best);
        for (int iteration = 0; iteration < MAX_ITERATIONS; iteration++) {
            double decrement = 0;
            invert_gram(&best, damping, inverse);
            for (int j = 0; j < SIZE; j++) {
                double step = 0;
                for (int k = 0; k < SIZE; k++) step += inverse[j][k] * best.products[k];
                trial.params[j] = best.params[j] + step;
                decrement += step * best.products[j];
            }
            if (decrement < 9e-12 * best.squares / (row_count - SIZE)) break;
            sum_rows(x, ys, row_count, &trial);
            const int is_accepted = trial.squares <= best.squares * (1 + 1e-13);
            if (is_accepted) best = trial;
            damping *= is_accepted ? 0.1 : 10;
        }
        invert_gram(&best, 0, inverse);
        for (int j = 0; j < SIZE; j++) {
            params[j] = trial.params[j];
            errors[j] = sqrt(inverse[j][j] * best.squares / (row_count - SIZE));
        }
    }
}
